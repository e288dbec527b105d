{{/* The router's config file: the user's keys, and those that must agree with the other manifests. */}}
{{- define "kvrouter.config" -}}
{{- /* Without the empty list, a file whose last worker is gone would look cut off, and not be reloaded. */}}
{{- $config := dict "port" 8080 "admin_port" 8081 "workers" list }}
{{- $_ := set $config "fleet" (printf "%s.%s" .Release.Namespace (include "kvrouter.fullname" .)) }}
{{- $_ = set $config "shutdown_delay" .Values.shutdown.delaySeconds }}
{{- $_ = set $config "shutdown_grace" .Values.shutdown.graceSeconds }}
{{- range $role := list "prefill" "decode" "worker" }}
  {{- with get $.Values.discovery (printf "%sSelector" $role) }}
    {{- $_ = set $config (printf "%s_selector" $role) . }}
  {{- end }}
{{- end }}
{{- with .Values.discovery.inferencePool }}
  {{- $_ = set $config "inference_pool" . }}
{{- end }}
{{- if include "kvrouter.discovers" . }}
  {{- $_ = set $config "namespace" (include "kvrouter.enginesNamespace" .) }}
{{- end }}
{{- if .Values.simulator.enabled }}
  {{- range $role := list "prefill" "decode" }}
    {{- $selector := printf "app.kubernetes.io/instance=%s,app.kubernetes.io/component=sim-%s" $.Release.Name $role }}
    {{- $_ = set $config (printf "%s_selector" $role) $selector }}
  {{- end }}
  {{- $_ = set $config "tokenizer" (dict "sim" "/opt/kvrouter/sim-tokenizer") }}
{{- end }}
{{- if (.Values.tls).secret }}
  {{- $_ = set $config "tls_cert" "/etc/kvrouter-tls/tls.crt" }}
  {{- $_ = set $config "tls_key" "/etc/kvrouter-tls/tls.key" }}
{{- end }}
{{- if .Values.lmcache.enabled }}
  {{- $host := contains ":" .Values.config.host | ternary (printf "[%s]" .Values.config.host) .Values.config.host }}
  {{- $_ = set $config "lmcache_notify" (printf "tcp://%s:7500" $host) }}
{{- end }}
{{- if include "kvrouter.listsTenants" . }}
  {{- $_ = set $config "tenants" list }}
{{- end }}
{{- $config = mergeOverwrite $config (deepCopy .Values.config) }}
{{- range $config.tenants }}
  {{- if not (hasKey . "keys") }}
    {{- $_ = set . "keys" (list (dict "file" (printf "/etc/kvrouter-tenants/%s" .name))) }}
  {{- end }}
{{- end }}
{{- toYaml $config }}
{{- end }}

{{/* Mistakes that span several values, which the schema would report obscurely. */}}
{{- define "kvrouter.check" -}}
{{- with .Values }}
{{- if and .redis.url .redis.urlFrom.secret }}
  {{- fail "give either redis.url or redis.urlFrom.secret, not both" }}
{{- end }}
{{- if regexMatch "@|password=" .redis.url }}
  {{- fail "redis.url would show its password in the Deployment; put the URL in a Secret, and name that in redis.urlFrom.secret" }}
{{- end }}
{{- $hasRedis := or .redis.bundled.enabled .redis.url .redis.urlFrom.secret }}
{{- if and (gt (int .replicas) 1) (not $hasRedis) }}
  {{- fail "replicas share their load through Redis: give redis.url or redis.urlFrom.secret, enable redis.bundled, or set replicas to 1" }}
{{- end }}
{{- if and (gt (int .config.processes) 1) (not $hasRedis) }}
  {{- fail "config.processes share their load through Redis: give redis.url or redis.urlFrom.secret, or enable redis.bundled" }}
{{- end }}
{{- if and (eq (.config.response_store | default "") "redis") (not $hasRedis) }}
  {{- fail "config.response_store is redis, so give redis.url or redis.urlFrom.secret, or enable redis.bundled" }}
{{- end }}
{{- if and .simulator.enabled (values .discovery | compact) }}
  {{- fail "simulator.enabled takes over discovery; leave the discovery values empty, or turn the simulator off" }}
{{- end }}
{{- if and (.httpRoute).enabled (not .httpRoute.parentRefs) }}
  {{- fail "httpRoute.parentRefs must name a Gateway, as in [{name: public, namespace: gateways}]" }}
{{- end }}
{{- if include "kvrouter.listsTenants" $ }}
  {{- include "kvrouter.checkTenants" $ }}
{{- end }}
{{- if and (.autoscaling).targets (not .autoscaling.prometheus.serverAddress) }}
  {{- fail "autoscaling needs autoscaling.prometheus.serverAddress, such as http://prometheus-operated.monitoring:9090" }}
{{- end }}
{{- if and (.autoscaling).targets (not (or .serviceMonitor.enabled .autoscaling.seriesLabels)) }}
  {{- fail "autoscaling needs the routers' series: set serviceMonitor.enabled, or give autoscaling.seriesLabels, such as {job: kvrouter}" }}
{{- end }}
{{- $scaled := dict }}
{{- range (.autoscaling).targets }}
  {{- $fleet := printf "%s workers of %s" .role .model }}
  {{- if gt (int .minReplicas) (int .maxReplicas) }}
    {{- fail (printf "the minReplicas of %s is above its maxReplicas" .name) }}
  {{- else if has .name (values $scaled) }}
    {{- fail (printf "autoscaling.targets lists %s twice" .name) }}
  {{- else if hasKey $scaled $fleet }}
    {{- fail (printf "%s and %s would each be scaled to all the %s; list only one" (get $scaled $fleet) .name $fleet) }}
  {{- end }}
  {{- $_ := set $scaled $fleet .name }}
{{- end }}
{{- range .env }}
  {{- if has .name (list "KVROUTER_SHUTDOWN_DELAY" "KVROUTER_SHUTDOWN_GRACE") }}
    {{- fail (printf "the pod's grace period would not follow %s in env; set shutdown.delaySeconds and shutdown.graceSeconds" .name) }}
  {{- else if eq .name "KVROUTER_PROCESSES" }}
    {{- fail "the pod's resources would not follow KVROUTER_PROCESSES in env; set config.processes" }}
  {{- end }}
{{- end }}
{{- if and .lmcache.enabled (eq (int .lmcache.port) (int .admin.port)) }}
  {{- fail "lmcache.port and admin.port are ports of one Service, so they must differ" }}
{{- end }}
{{- end }}
{{- end }}
