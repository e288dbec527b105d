# No image is published. Build one from the Dockerfile, push it, and name it here.
image:
  repository: kvrouter
  tag: ""           # The chart's appVersion
  digest: ""        # sha256:..., which beats the tag
  pullPolicy: ""    # Never for the bare name above, which only `kind load` or the like supplies; else IfNotPresent
imagePullSecrets: []

replicas: 2

# Label selectors for the engines' pods, such as "app=vllm,role=prefill". With none and no pool, the chart
# grants no API access.
discovery:
  prefillSelector: ""
  decodeSelector: ""
  workerSelector: ""    # Engines that are not split
  inferencePool: ""     # The name of a Gateway API InferencePool, such as llm-d's, in place of the selectors
  namespace: ""         # The release's own

# The router's config file; docs/configuration.md lists the keys. A change to `prefill`, `decode`, `worker`,
# `workers`, `aliases` or `tenants` is picked up without a restart.
config:
  host: 0.0.0.0               # "::" in an IPv6 cluster
  max_open_bytes: 536870912   # Bodies take up to about twice this, which must fit the memory limit
  # tenants: [{name: search, share: 3}, {name: batch, max_concurrent: 16}]    # Their keys are in keys.tenants
  # response_store: redis     # For previous_response_id with several replicas. It puts prompts and replies in Redis

# Each key is an entry of a Secret. Without `secret`, the chart makes one up, and keeps it across upgrades. Tools
# that only render the chart, such as Argo CD, would get a new one each time: give them Secrets of your own.
keys:
  api: {enabled: true, secret: "", key: api-key, besideTenants: true}    # Beside tenants, it is one named default
  tenants: {secret: ""}                       # It has an entry for each tenant's name, with a key on each line. Never made up
  admin: {secret: "", key: admin-key}
  redis: {secret: "", key: redis-password}    # For the bundled Redis. Letters and digits, since it goes into a URL
  worker: {secret: "", key: worker-key}       # Sent to the engines. Never made up

# A Secret of type kubernetes.io/tls. With it, both ports serve HTTPS, and a renewal needs no restart.
tls:
  secret: ""

shutdown:
  delaySeconds: 10     # New requests are still served, while the Service and load balancers catch up
  graceSeconds: 600    # Running requests then get this long at most. The pod ends as soon as they have

service:
  type: ClusterIP
  port: 8080
  annotations: {}
# Attaches that Service to a Gateway.
httpRoute:
  enabled: false
  parentRefs: []    # Such as [{name: public, namespace: gateways}]
  hostnames: []
  timeout: 0s       # For a whole reply. 0s leaves it to the router, and "" to the Gateway, whose own may be 15 s
  annotations: {}
# A second Service, NAME-admin, is always ClusterIP. It has /admin, /metrics, /dashboard and LMCache's notices.
admin:
  port: 8081
lmcache:
  enabled: false
  port: 7500

redis:
  # Your own Redis, in place of the bundled one. Put a URL that has a password in a Secret.
  url: ""
  urlFrom: {secret: "", key: redis-url}
  # One pod without a disk: routing goes on while it is away, and the replicas refill it.
  bundled:
    enabled: true
    image: redis:7.2-alpine
    maxMemory: 384mb
    resources:
      requests: {cpu: 100m, memory: 128Mi}
      limits: {memory: 512Mi}

# For each of config.processes, `auto` requests 500m and 512Mi, and sets a limit of 4Gi. A quantity is for the whole pod.
# A process uses about one core at most. A CPU limit would add its throttling to every stream.
resources:
  requests: {cpu: auto, memory: auto}
  limits: {memory: auto}
scratchSize: 1Gi    # /tmp, which holds the downloaded tokenizers

env: []             # Such as HF_TOKEN, SSL_CERT_FILE or OTEL_EXPORTER_OTLP_ENDPOINT
envFrom: []
volumes: []         # Such as a tokenizer's folder, or a CA
volumeMounts: []

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1
rbac:
  create: true
serviceAccount:
  create: true
  name: ""
  annotations: {}

podLabels: {}
podAnnotations: {}
topologySpreadConstraints: []    # By default, replicas prefer different nodes and zones
affinity: {}

# These apply to every pod of the chart.
nodeSelector: {}
tolerations: []
priorityClassName: ""
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001    # On OpenShift, set these three to null
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# Limits who may connect to the chart's pods. Each list holds NetworkPolicy peers. An empty one means every pod
# of this namespace.
networkPolicy:
  enabled: false
  clients: []
  operators: []    # Prometheus, and whoever uses the admin API
  engines: []      # LMCache's notices. Empty means the namespace of discovery

# For the Prometheus Operator. `labels` are those by which your Prometheus selects such objects.
serviceMonitor:
  enabled: false
  interval: 15s
  engines: true    # Also scrape /metrics/engines
  # With tls.secret, and if this is empty, the certificate is not checked: a scrape goes to a pod's IP, with no key.
  tlsConfig: {}
  labels: {}
alerts:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's sidecar.
grafanaDashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
  annotations: {}

# KEDA scales each target to the number of workers that the routers ask for.
autoscaling:
  targets: []
  # - name: vllm-decode       # In the namespace of discovery
  #   kind: Deployment        # Or LeaderWorkerSet or StatefulSet
  #   model: Qwen/Qwen3-32B
  #   role: decode            # Or prefill, or worker for engines that are not split
  #   minReplicas: 1
  #   maxReplicas: 8
  #   workersPerReplica: 1    # More if a pod or group has several serving ports
  prometheus:              # Further entries, such as authModes, go to KEDA's Prometheus trigger too
    serverAddress: ""
  authenticationRef: {}
  seriesLabels: {}         # Those of these routers' series in Prometheus. By default, what serviceMonitor gives them
  behavior:                # The HorizontalPodAutoscaler's. A worker that leaves takes its cache along, so they go slowly
    scaleDown:
      policies: [{type: Percent, value: 10, periodSeconds: 120}]

# Simulated engines, for a trial without GPUs. They serve the model `sim`, and are found by discovery.
simulator:
  enabled: false
  engine: vllm    # Or sglang
  prefill: 2
  decode: 2
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}

nameOverride: ""
fullnameOverride: ""
