apiVersion: v1
kind: Service
metadata:
  {{- include "kvrouter.metadata" (list . "router") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "kvrouter.selectorLabels" (list . "router") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http, appProtocol: {{ include "kvrouter.scheme" . }}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvrouter.metadata" (list . "admin") | nindent 2 }}
spec:
  # A router with no worker is not ready, which is just when its admin API is wanted.
  publishNotReadyAddresses: true
  selector:
    {{- include "kvrouter.selectorLabels" (list . "router") | nindent 4 }}
  ports:
    - {name: admin, port: {{ .Values.admin.port }}, targetPort: admin, appProtocol: {{ include "kvrouter.scheme" . }}}
    {{- if .Values.lmcache.enabled }}
    - {name: lmcache, port: {{ .Values.lmcache.port }}, targetPort: lmcache}
    {{- end }}
