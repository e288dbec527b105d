{{- if .Values.simulator.enabled }}
{{- range $role := list "prefill" "decode" }}
{{- $engine := list $ (printf "sim-%s" $role) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvrouter.metadata" $engine | nindent 2 }}
spec:
  replicas: {{ get $.Values.simulator $role }}
  selector:
    matchLabels:
      {{- include "kvrouter.selectorLabels" $engine | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvrouter.labels" $engine | nindent 8 }}
    spec:
      {{- include "kvrouter.podDefaults" $ | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: engine
          {{- include "kvrouter.image" $ | nindent 10 }}
          {{- include "kvrouter.containerDefaults" $ | nindent 10 }}
          args: [simulate, --{{ $role }}=1, --engine={{ $.Values.simulator.engine }}, --host=$(POD_IP), --port=8000]
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          resources:
            {{- toYaml $.Values.simulator.resources | nindent 12 }}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: scratch
          emptyDir: {sizeLimit: 16Mi}
{{- end }}
{{- end }}
