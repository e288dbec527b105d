{{- if include "kvrouter.bundlesRedis" . }}
{{- $redis := list . "redis" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvrouter.metadata" $redis | nindent 2 }}
spec:
  replicas: 1
  # Two servers at once would split the routers between them.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "kvrouter.selectorLabels" $redis | nindent 6 }}
  template:
    metadata:
      labels:
        {{- /* Without the chart's version, so that an upgrade does not restart Redis along with the routers. */}}
        {{- include "kvrouter.selectorLabels" $redis | nindent 8 }}
    spec:
      {{- include "kvrouter.podDefaults" . | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: {{ quote .Values.redis.bundled.image }}
          {{- include "kvrouter.containerDefaults" . | nindent 10 }}
          command: [redis-server]
          args: [--save, "", --maxmemory, {{ quote .Values.redis.bundled.maxMemory }}, --requirepass, $(REDISCLI_AUTH)]
          env:
            - name: REDISCLI_AUTH
              {{- include "kvrouter.fromSecret" (list . .Values.keys.redis) | nindent 14 }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          livenessProbe:
            exec: {command: [redis-cli, -h, 127.0.0.1, ping]}
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.redis.bundled.resources | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvrouter.metadata" $redis | nindent 2 }}
spec:
  selector:
    {{- include "kvrouter.selectorLabels" $redis | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
