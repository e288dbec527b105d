{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "kvrouter.metadata" (list . "router") | fromYaml | merge (pick .Values.serviceMonitor "labels" | deepCopy) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "kvrouter.selectorLabels" (list . "admin") | nindent 6 }}
  endpoints:
    - port: admin
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- include "kvrouter.scrapeTls" . | nindent 6 }}
    {{- if .Values.serviceMonitor.engines }}
    - port: admin
      path: /metrics/engines
      interval: {{ .Values.serviceMonitor.interval }}
      {{- include "kvrouter.scrapeTls" . | nindent 6 }}
      # Two targets with equal labels would write to the same `up` series.
      relabelings: [{action: replace, targetLabel: endpoint, replacement: engines}]
    {{- end }}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "kvrouter.metadata" (list . "router") | fromYaml | merge (pick .Values.alerts "labels" | deepCopy) | toYaml | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.grafanaDashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvrouter.metadata" (list . "grafana") | fromYaml | merge (pick .Values.grafanaDashboard "labels" "annotations" | deepCopy) | toYaml | nindent 2 }}
data:
  kvrouter.json: |
    {{- .Files.Get "files/grafana-dashboard.json" | nindent 4 }}
{{- end }}
