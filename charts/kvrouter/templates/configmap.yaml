{{- include "kvrouter.check" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvrouter.metadata" (list . "router") | nindent 2 }}
data:
  config.yaml: |
    {{- include "kvrouter.config" . | nindent 4 }}
