# docker compose up                  the router, Redis, Prometheus and four simulated engines
# docker compose --profile gpu up    the same, with a vLLM prefill/decode pair on two GPUs in their place
name: kvrouter

x-hardened: &hardened
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-checks: &checks
  interval: 5s
  timeout: 5s
  start_period: 1m

x-router: &router
  <<: *hardened
  build: .
  restart: unless-stopped
  tmpfs: [/tmp]
  environment:
    KVROUTER_REDIS: redis://redis:6379
    KVROUTER_ADMIN_PORT: "8081"
    KVROUTER_URL: http://127.0.0.1:8081  # For `docker compose exec router kvrouter status`.
    KVROUTER_ADMIN_KEY: ${KVROUTER_ADMIN_KEY:-trial}
    KVROUTER_API_KEY:
    KVROUTER_SHUTDOWN_GRACE: ${KVROUTER_SHUTDOWN_GRACE:-10m}
    HF_TOKEN:
  ports:
    - 127.0.0.1:${ROUTER_PORT:-8080}:8080
    - 127.0.0.1:${ADMIN_PORT:-8081}:8081
  depends_on:
    redis: {condition: service_healthy}
  # The parts of a duration add up. The last is for --shutdown-delay, and for handing over the leases in Redis.
  stop_grace_period: ${KVROUTER_SHUTDOWN_GRACE:-10m}15s
  healthcheck: &router-check
    <<: *checks
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/ready')"]

x-vllm: &vllm
  profiles: [gpu]
  image: ${VLLM_IMAGE:-vllm/vllm-openai:v0.32.0}
  # The other engine must be able to reach this address, and ZMQ binds no host names.
  entrypoint:
    - sh
    - -c
    - VLLM_NIXL_SIDE_CHANNEL_HOST=$$(hostname -i | cut -d ' ' -f 1) exec vllm serve "$$@"
    - vllm
    - ${MODEL:-Qwen/Qwen3-0.6B}
    - --port=8000
    - --enable-prefix-caching
    - --enable-prompt-tokens-details
    - '--kv-events-config={"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'
  environment:
    HF_TOKEN:
  ipc: host
  volumes: ["models:/root/.cache/huggingface"]
  healthcheck:
    <<: *checks
    start_period: 30m
    test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]

services:
  router:
    <<: *router
    profiles: [simulated]
    command: >-
      serve --prefill engines:8100 --prefill engines:8101 --decode engines:8102 --decode engines:8103
      --tokenizer /opt/kvrouter/sim-tokenizer --fleet simulated

  engines:
    <<: *hardened
    profiles: [simulated]
    build: .
    restart: unless-stopped
    tmpfs: [/tmp]
    command: simulate --prefill 2 --decode 2 --host engines --port 8100
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://engines:8103/health')"]

  router-gpu:
    <<: *router
    profiles: [gpu]
    command: serve --prefill prefill:8000 --decode decode:8000 --fleet gpu
    networks:
      default: {aliases: [router]}
    healthcheck:
      <<: *router-check
      start_period: 30m

  prefill:
    <<: *vllm
    command: ['--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_producer"}']
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${PREFILL_GPU:-0}"], capabilities: [gpu]}]

  decode:
    <<: *vllm
    command: ['--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_consumer"}']
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${DECODE_GPU:-1}"], capabilities: [gpu]}]

  redis:
    <<: *hardened
    image: redis:7.2-alpine
    restart: unless-stopped
    user: redis
    command: [redis-server, --save, ""]
    healthcheck:
      <<: *checks
      test: [CMD, redis-cli, -h, redis, ping]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    cap_drop: [ALL]
    command:
      - --config.file=/etc/prometheus/kvrouter.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    configs:
      - {source: scraping, target: /etc/prometheus/kvrouter.yml}
      - {source: alerts, target: /etc/prometheus/alerts.yml}
    volumes: ["metrics:/prometheus"]
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    healthcheck:
      <<: *checks
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

configs:
  alerts:
    file: charts/kvrouter/files/alerts.yaml
  scraping:
    content: |
      global: {scrape_interval: 5s, evaluation_interval: 5s}
      rule_files: [alerts.yml]
      scrape_configs:
        - job_name: kvrouter
          static_configs:
            - targets: ["router:8081"]
            - targets: ["router:8081"]
              labels: {__metrics_path__: /metrics/engines, endpoint: engines}

volumes:
  metrics:
  models:
