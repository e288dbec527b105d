{{- with .Values.httpRoute }}
{{- if .enabled }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "kvrouter.metadata" (list $ "router") | fromYaml | merge (pick . "annotations" | deepCopy) | toYaml | nindent 2 }}
spec:
  parentRefs:
    {{- toYaml .parentRefs | nindent 4 }}
  {{- with .hostnames }}
  hostnames:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    # Some inference routes are outside /v1. The admin API is on another Service.
    - matches: [{path: {type: PathPrefix, value: /}}]
      backendRefs: [{name: {{ include "kvrouter.fullname" $ }}, port: {{ $.Values.service.port }}}]
      {{- with .timeout }}
      timeouts: {request: {{ quote . }}}
      {{- end }}
{{- end }}
{{- end }}
