{{- $router := list . "router" -}}
{{- $scheme := include "kvrouter.scheme" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvrouter.metadata" $router | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "kvrouter.selectorLabels" $router | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "kvrouter.labels" $router | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- /* The router reloads its workers, aliases and tenants by itself. Any other setting needs a restart. */}}
        {{- $settings := omit (include "kvrouter.config" . | fromYaml) "prefill" "decode" "worker" "workers" "aliases" }}
        {{- /* But it keeps its tenants if the file no longer has the list. */}}
        {{- if hasKey $settings "tenants" }}{{ $_ := set $settings "tenants" list }}{{ end }}
        checksum/settings: {{ toYaml $settings | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "kvrouter.podDefaults" . | nindent 6 }}
      serviceAccountName: {{ include "kvrouter.serviceAccountName" . | quote }}
      automountServiceAccountToken: {{ not (empty (include "kvrouter.discovers" .)) }}
      # The last ten seconds are for ending what outlasts the grace, and for handing over the leases in Redis.
      terminationGracePeriodSeconds: {{ add .Values.shutdown.delaySeconds .Values.shutdown.graceSeconds 10 }}
      {{- with .Values.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "kvrouter.selectorLabels" $router | nindent 14 }}
        {{- end }}
        {{- end }}
      containers:
        - name: router
          {{- include "kvrouter.image" . | nindent 10 }}
          {{- include "kvrouter.containerDefaults" . | nindent 10 }}
          # The image sets a host in a variable, which would beat the file's.
          args: [serve, --config=/etc/kvrouter/config.yaml, "--host={{ .Values.config.host }}"]
          env:
            # For `kubectl exec ... -- kvrouter status`.
            - {name: KVROUTER_URL, value: "{{ $scheme }}://127.0.0.1:8081"}
            - name: KVROUTER_ADMIN_KEY
              {{- include "kvrouter.fromSecret" (list . .Values.keys.admin) | nindent 14 }}
            {{- if include "kvrouter.hasApiKey" . }}
            - name: KVROUTER_API_KEY
              {{- include "kvrouter.fromSecret" (list . .Values.keys.api) | nindent 14 }}
            {{- end }}
            {{- if .Values.keys.worker.secret }}
            - name: KVROUTER_WORKER_KEY
              {{- include "kvrouter.fromSecret" (list . .Values.keys.worker) | nindent 14 }}
            {{- end }}
            {{- if include "kvrouter.bundlesRedis" . }}
            - name: REDIS_PASSWORD
              {{- include "kvrouter.fromSecret" (list . .Values.keys.redis) | nindent 14 }}
            - name: KVROUTER_REDIS
              value: redis://:$(REDIS_PASSWORD)@{{ include "kvrouter.fullname" . }}-redis:6379
            {{- else if .Values.redis.urlFrom.secret }}
            - name: KVROUTER_REDIS
              {{- include "kvrouter.fromSecret" (list . .Values.redis.urlFrom) | nindent 14 }}
            {{- else if .Values.redis.url }}
            - name: KVROUTER_REDIS
              value: {{ quote .Values.redis.url }}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 8081}
            {{- if .Values.lmcache.enabled }}
            - {name: lmcache, containerPort: 7500}
            {{- end }}
          startupProbe:
            httpGet: {path: /health, port: http, scheme: {{ upper $scheme }}}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /ready, port: http, scheme: {{ upper $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
          # Slow to give up, since a restart cuts every stream of a replica that may only be busy.
          livenessProbe:
            httpGet: {path: /health, port: http, scheme: {{ upper $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            {{- include "kvrouter.resources" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/kvrouter, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            {{- if (.Values.tls).secret }}
            - {name: tls, mountPath: /etc/kvrouter-tls, readOnly: true}
            {{- end }}
            {{- if (.Values.keys.tenants).secret }}
            - {name: tenants, mountPath: /etc/kvrouter-tenants, readOnly: true}
            {{- end }}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "kvrouter.fullname" . }}}
        - name: scratch
          emptyDir: {sizeLimit: {{ .Values.scratchSize }}}
        {{- with (.Values.tls).secret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with (.Values.keys.tenants).secret }}
        - name: tenants
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
