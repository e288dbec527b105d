{{- define "kvrouter.name" -}}
{{ .Values.nameOverride | default .Chart.Name }}
{{- end }}

{{/* Short enough for the longest suffix to fit a Service's 63 characters. */}}
{{- define "kvrouter.fullname" -}}
{{- $name := include "kvrouter.name" . }}
{{- $joined := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- .Values.fullnameOverride | default $joined | replace "." "-" | trunc 51 | trimSuffix "-" }}
{{- end }}

{{/* The next three take (list $ COMPONENT). */}}
{{- define "kvrouter.selectorLabels" -}}
app.kubernetes.io/name: {{ include "kvrouter.name" (first .) | quote }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "kvrouter.labels" -}}
{{- $ := first . -}}
{{ include "kvrouter.selectorLabels" . }}
app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $.Chart.Name $.Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "kvrouter.metadata" -}}
{{- $ := first . -}}
name: {{ include "kvrouter.fullname" $ }}{{ if ne (last .) "router" }}-{{ last . }}{{ end }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "kvrouter.labels" . | nindent 2 }}
{{- end }}

{{/* The bare name is never pulled, since no registry's image of that name is ours. */}}
{{- define "kvrouter.image" -}}
{{- with .Values.image -}}
{{- $version := .digest | empty | ternary (printf ":%v" (.tag | default $.Chart.AppVersion)) (printf "@%s" .digest) -}}
image: {{ print .repository $version | quote }}
imagePullPolicy: {{ .pullPolicy | default (eq .repository "kvrouter" | ternary "Never" "IfNotPresent") }}
{{- end }}
{{- end }}

{{- define "kvrouter.podDefaults" -}}
# A Service named kvrouter would otherwise set KVROUTER_PORT and others.
enableServiceLinks: false
securityContext:
  {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- range $field, $value := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
{{- if $value }}
{{ dict $field $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{- define "kvrouter.containerDefaults" -}}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  {{- toYaml .Values.securityContext | nindent 2 }}
{{- end }}

{{- define "kvrouter.resources" -}}
{{- $count := .Values.config.processes | default 1 | int }}
{{- $requests := dict "cpu" (printf "%dm" (mul 500 $count)) "memory" (printf "%dMi" (mul 512 $count)) }}
{{- $auto := dict "requests" $requests "limits" (dict "memory" (printf "%dGi" (mul 4 $count))) }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- range $kind, $quantities := $resources }}
  {{- range $name, $quantity := $quantities }}
    {{- if eq (toString $quantity) "auto" }}
      {{- $_ := set $quantities $name (dig $kind $name "" $auto | required (printf "resources.%s.%s cannot be auto" $kind $name)) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toYaml $resources }}
{{- end }}

{{- define "kvrouter.serviceAccountName" -}}
{{ .Values.serviceAccount.name | default (.Values.serviceAccount.create | ternary (include "kvrouter.fullname" .) "default") }}
{{- end }}

{{- define "kvrouter.enginesNamespace" -}}
{{ .Values.discovery.namespace | default .Release.Namespace }}
{{- end }}

{{- define "kvrouter.scheme" -}}
{{ if (.Values.tls).secret }}https{{ else }}http{{ end }}
{{- end }}

{{- define "kvrouter.scrapeTls" -}}
{{- if (.Values.tls).secret -}}
scheme: https
tlsConfig: {{ .Values.serviceMonitor.tlsConfig | default (dict "insecureSkipVerify" true) | toJson }}
{{- end }}
{{- end }}

{{/* The next two are empty for no. */}}
{{- define "kvrouter.discovers" -}}
{{- with .Values.discovery }}{{ if or .prefillSelector .decodeSelector .workerSelector .inferencePool $.Values.simulator.enabled }}yes{{ end }}{{ end }}
{{- end }}

{{- define "kvrouter.bundlesRedis" -}}
{{- with .Values.redis }}{{ if and .bundled.enabled (not .url) (not .urlFrom.secret) }}yes{{ end }}{{ end }}
{{- end }}

{{/* Takes (list $ ENTRY), where the entry has a `key` and perhaps a `secret`. */}}
{{- define "kvrouter.fromSecret" -}}
valueFrom:
  secretKeyRef:
    name: {{ (last .).secret | default (printf "%s-keys" (include "kvrouter.fullname" (first .))) | quote }}
    key: {{ (last .).key | quote }}
{{- end }}
