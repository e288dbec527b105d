# Prometheus rules for kvrouter. They need /metrics and /metrics/engines of every replica.
# A namespace and job are taken for one fleet. Its replicas repeat the workers' figures, hence each `max`.
groups:
  - name: kvrouter-service
    rules:
      - alert: KvrouterMissing
        expr: absent(kvrouter_replicas)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No kvrouter is being scraped.
          description: Every replica is down, or Prometheus cannot reach their /metrics.

      # Each `or` is for a selector or a pool whose pods are all gone or pending, since those have no state.
      - alert: KvrouterNoReadyWorker
        expr: >-
          max by (namespace, job, role) (
            kvrouter_worker_state{state="ready"}
            or 0 * label_replace(kvrouter_discovery_up{source=~".*_selector"}, "role", "$1", "source", "(.*)_selector")
            or (0 * label_replace(kvrouter_discovery_up{source="inference_pool"}, "role", "any", "source", ".*")
              unless on (namespace, job) kvrouter_worker_state))
          == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker of role {{ $labels.role }} is ready.
          description: kvrouter status says why, and kvrouter doctor checks each worker.

      - alert: KvrouterModelDown
        expr: max by (namespace, job, model) (kvrouter_model_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The model {{ $labels.model }} cannot be served.
          description: It has no ready unsplit worker and no usable pair. kvrouter status says why.

      # 501 is an engine's answer to a request for something that it does not offer.
      - alert: KvrouterErrors
        expr: >-
          sum by (namespace, job) (rate(kvrouter_http_requests_total{
            route!~"/admin/.*|/metrics.*|/dashboard.*|/docs.*|/openapi.json|/health|/ready|other", status=~"5..", status!="501"}[5m]))
          / sum by (namespace, job) (rate(kvrouter_http_requests_total{
            route!~"/admin/.*|/metrics.*|/dashboard.*|/docs.*|/openapi.json|/health|/ready|other"}[5m]))
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."
          description: kvrouter_requests_total has the causes, and kvrouter_worker_faults_total the workers.

      - alert: KvrouterSlowFirstToken
        expr: >-
          histogram_quantile(0.95,
            sum by (namespace, job, model, le) (rate(kvrouter_time_to_first_token_seconds_bucket[5m])))
          > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One in twenty streams of {{ $labels.model }} waits over 5 s for its first token.
          description: The queue and prefill phases show where the time goes. 5 s is the default --ttft-target.

      - alert: KvrouterShedding
        expr: sum by (namespace, job, reason) (rate(kvrouter_shed_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are being refused ({{ $labels.reason }}).
          description: The fleet is past its capacity. Add decode workers for decode_full, and otherwise prefill workers.

      - alert: KvrouterStoreDown
        expr: max by (namespace, job) (kvrouter_store_state{state="ok"} == bool 0) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica is without Redis.
          description: It still serves, but does not see the others' load, and its index would not survive a restart.

      - alert: KvrouterDiscoveryDown
        expr: min by (namespace, job, source) (kvrouter_discovery_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica cannot follow its {{ $labels.source }}.
          description: It keeps the workers that it has, but misses changes, and a new replica may find none. kvrouter status has the error.

      # A pod has no address while it is pending, which is usual.
      - alert: KvrouterPodsSkipped
        expr: max by (namespace, job, reason) (kvrouter_discovery_skipped_pods{reason!="no_address"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pods match a selector but get no requests ({{ $labels.reason }}).
          description: kvrouter status names each pod and what is wrong with it.

  - name: kvrouter-routing
    rules:
      - alert: KvrouterWorkerDown
        expr: max by (namespace, job, worker) (kvrouter_worker_state{state="down"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.worker }} is down for at least one replica.
          description: Its warning in kvrouter status names the check that fails.

      # Left out are the reasons for being down, one with its own rule, and two that last by design.
      - alert: KvrouterWorkerWarning
        expr: >-
          max by (namespace, job, worker, reason) (kvrouter_worker_warning{
            reason!~"hits_mispredicted|no_events|started_cold"}) == 1
          unless on (namespace, job, worker) kvrouter_worker_state{state="down"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.worker }} has the warning {{ $labels.reason }}.
          description: kvrouter status shows its text and the likely fix.

      - alert: KvrouterHitsMispredicted
        expr: max by (namespace, job, worker) (kvrouter_worker_warning{reason="hits_mispredicted"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The cache hits of {{ $labels.worker }} are not those that routing expects.
          description: Its index or its tokens are wrong, or it evicts prefixes before their requests run. Run kvrouter doctor.

      - alert: KvrouterIndexResets
        expr: >-
          max by (namespace, job, worker) (
            sum without (reason) (increase(kvrouter_index_resets_total{reason!~"restart|resync"}[30m])))
          > 2.5
        labels: {severity: warning}
        annotations:
          summary: The index of {{ $labels.worker }} keeps being cleared.
          description: Event batches are lost or corrupt, so routing forgets what it holds. Check its replay socket.

      - alert: KvrouterRoutingByLoad
        expr: >-
          sum by (namespace, job) (rate(kvrouter_tokenized_total{source="none"}[5m]))
          / sum by (namespace, job) (rate(kvrouter_tokenized_total[5m]))
          > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of prompts are routed without regard to the cache."
          description: They could not be tokenized, for the reasons in kvrouter_tokenize_fallbacks_total.

  - name: kvrouter-engines
    rules:
      # The `or` is for a cache so small that it has never had a hit.
      - alert: KvrouterCacheTooSmall
        expr: >-
          sum by (namespace, job, tier) (rate(kvrouter_kv_missed_tokens_total{outcome="recomputed"}[30m]))
          > on (namespace, job) group_left
          0.25 * sum by (namespace, job) (
            rate(kvrouter_kv_age_tokens_total{event="hit"}[30m]) or 0 * rate(kvrouter_kv_missed_tokens_total[30m]))
        for: 30m
        labels: {severity: info}
        annotations:
          summary: The {{ $labels.tier }} tier evicts content shortly before it is asked for again.
          description: "{{ $value | humanize }} tokens a second are computed anew. GET /admin/cache estimates what a larger tier would gain."

      - alert: KvrouterKvMemoryFull
        expr: max by (namespace, job, worker) (kv_cache_usage_perc{engine_kind!=""}) > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Running requests fill the KV memory of {{ $labels.worker }}.
          description: No room is left for cached prefixes. Add workers, or lower --max-num-seqs or --max-running-requests.

      - alert: KvrouterRetractions
        expr: max by (namespace, job, worker) (rate(num_retracted_requests_total{engine_kind!=""}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} keeps putting running requests back."
          description: It admits more than its KV memory holds. Lower --max-num-seqs or --max-running-requests.

      - alert: KvrouterTransfersFailing
        expr: max by (namespace, job, worker) (rate(kv_transfer_failures_total{engine_kind!=""}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: KV transfers keep failing on {{ $labels.worker }}.
          description: kvrouter doctor tells which stage of the hand-off fails.

      - alert: KvrouterEngineMetricsMissing
        expr: >-
          max by (namespace, job, worker) (kvrouter_engine_scrape_up) == 0
          and max by (namespace, job, worker) (kvrouter_worker_state{state="ready"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.worker }} serves, but its own metrics are missing."
          description: The engine rules cannot fire for it. SGLang needs --enable-metrics; kvrouter_engine_scrape_problems_total has the reason.
