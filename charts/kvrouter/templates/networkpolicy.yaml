{{- if .Values.networkPolicy.enabled }}
{{- $thisNamespace := list (dict "podSelector" dict) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvrouter.metadata" (list . "router") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvrouter.selectorLabels" (list . "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      from:
        {{- .Values.networkPolicy.clients | default $thisNamespace | toYaml | nindent 8 }}
    - ports: [{port: admin}]
      from:
        {{- .Values.networkPolicy.operators | default $thisNamespace | toYaml | nindent 8 }}
    {{- if .Values.lmcache.enabled }}
    - ports: [{port: lmcache}]
      from:
        {{- with .Values.networkPolicy.engines }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ include "kvrouter.enginesNamespace" . | quote }}
        {{- end }}
    {{- end }}
{{- /* The other pods take connections from the routers, and decode engines fetch from prefill engines. */}}
{{- $callers := dict }}
{{- if include "kvrouter.bundlesRedis" . }}
  {{- $_ := set $callers "redis" (list "router") }}
{{- end }}
{{- if .Values.simulator.enabled }}
  {{- $_ := set $callers "sim-prefill" (list "router" "sim-decode") }}
  {{- $_ = set $callers "sim-decode" (list "router") }}
{{- end }}
{{- range $component, $from := $callers }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvrouter.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvrouter.selectorLabels" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        {{- range $from }}
        - podSelector:
            matchLabels:
              {{- include "kvrouter.selectorLabels" (list $ .) | nindent 14 }}
        {{- end }}
{{- end }}
{{- end }}
