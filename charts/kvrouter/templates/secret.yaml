{{- $needed := list .Values.keys.admin }}
{{- if include "kvrouter.hasApiKey" . }}{{ $needed = append $needed .Values.keys.api }}{{ end }}
{{- if include "kvrouter.bundlesRedis" . }}{{ $needed = append $needed .Values.keys.redis }}{{ end }}
{{- /* What an earlier revision made up is kept, so that an upgrade locks no client out. */}}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (printf "%s-keys" (include "kvrouter.fullname" .)) }}
{{- $data := dict }}
{{- range $needed }}
  {{- if not .secret }}
    {{- if hasKey $data .key }}{{ fail (printf "two of the keys are both named %s, so they would be equal" .key) }}{{ end }}
    {{- $_ := set $data .key (dig "data" .key (randAlphaNum 40 | b64enc) $earlier) }}
  {{- end }}
{{- end }}
{{- if $data }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvrouter.metadata" (list . "keys") | nindent 2 }}
type: Opaque
data:
  {{- toYaml $data | nindent 2 }}
{{- end }}
