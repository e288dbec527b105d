{{- $scaling := .Values.autoscaling }}
{{- /* The labels that the Prometheus Operator gives to what the ServiceMonitor scrapes. */}}
{{- $scraped := dict "namespace" .Release.Namespace "job" (printf "%s-admin" (include "kvrouter.fullname" .)) }}
{{- range ($scaling).targets }}
{{- $matchers := list }}
{{- range $label, $value := merge (pick . "model" "role") ($scaling.seriesLabels | default $scraped) }}
  {{- $matchers = append $matchers (printf "%s=%q" $label $value) }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- /* KEDA puts keda-hpa- before it, and the whole must fit a label. */}}
  name: {{ le (len .name) 54 | ternary .name (printf "%s-%s" (trunc 45 .name | trimSuffix ".") (sha256sum .name | trunc 8)) | quote }}
  namespace: {{ include "kvrouter.enginesNamespace" $ | quote }}
  labels:
    {{- include "kvrouter.labels" (list $ "autoscaling") | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: {{ eq (.kind | default "") "LeaderWorkerSet" | ternary "leaderworkerset.x-k8s.io/v1" "apps/v1" }}
    kind: {{ .kind | default "Deployment" }}
    name: {{ quote .name }}
  minReplicaCount: {{ .minReplicas | default 1 }}
  maxReplicaCount: {{ .maxReplicas }}
  {{- with $scaling.behavior }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        {{- toYaml . | nindent 8 }}
  {{- end }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        # Each router reports the whole fleet's figure.
        query: {{ printf "max(kvrouter_desired_workers{%s})" (join "," $matchers) | quote }}
        threshold: {{ .workersPerReplica | default 1 | quote }}
        # An empty result would count as 0. As an error, it leaves the replicas as they are.
        ignoreNullValues: "false"
        {{- toYaml $scaling.prometheus | nindent 8 }}
      {{- with $scaling.authenticationRef }}
      authenticationRef:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
