# For `promtool test rules`. A step is a minute. Each check lists all the alerts that fire at its time.
rule_files: [../../../charts/kvrouter/files/alerts.yaml]
tests:
  - name: no replica is scraped
    interval: 1m
    input_series:
      - {series: 'kvrouter_replicas{instance="a"}', values: 1x4 stale}
      - {series: 'kvrouter_replicas{instance="b"}', values: 1x9 stale}
    promql_expr_test:
      - {expr: &firing 'sum without (alertstate) (ALERTS{alertstate="firing"})', eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="KvrouterMissing", severity="critical"}', value: 1}

  - name: the only decode worker goes down, and one of two prefill workers drains
    interval: 1m
    input_series:
      - &scraped {series: 'kvrouter_replicas{instance="a"}', values: 1x60}
      - {series: 'kvrouter_worker_state{instance="a", worker="p1", role="prefill", state="ready"}', values: 1x20}
      - {series: 'kvrouter_worker_state{instance="a", worker="p2", role="prefill", state="ready"}', values: 0x20}
      - {series: 'kvrouter_worker_state{instance="a", worker="p2", role="prefill", state="down"}', values: 0x20}
      - {series: 'kvrouter_worker_state{instance="a", worker="d", role="decode", state="ready"}', values: 1x4 0x15}
      - {series: 'kvrouter_worker_state{instance="a", worker="d", role="decode", state="down"}', values: 0x4 1x15}
      - {series: 'kvrouter_worker_state{instance="b", worker="d", role="decode", state="ready"}', values: 1x4 0x15}
      - {series: 'kvrouter_worker_state{instance="b", worker="d", role="decode", state="down"}', values: 0x4 1x15}
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: []}
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="KvrouterNoReadyWorker", severity="critical", role="decode"}', value: 1}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="KvrouterNoReadyWorker", severity="critical", role="decode"}', value: 1}
          - {labels: '{alertname="KvrouterWorkerDown", severity="warning", worker="d"}', value: 1}

  - name: one of two models loses its workers
    interval: 1m
    input_series:
      - *scraped
      - {series: 'kvrouter_model_ready{model="up"}', values: 1x20}
      - {series: 'kvrouter_model_ready{model="lost"}', values: 1x4 0x15}
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: []}
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="KvrouterModelDown", severity="critical", model="lost"}', value: 1}

  - name: server errors count on the front door alone
    interval: 1m
    input_series:
      - *scraped
      - {series: 'kvrouter_http_requests_total{job="bad", route="/v1/completions", status="200"}', values: 0+90x20}
      - {series: 'kvrouter_http_requests_total{job="bad", route="/v1/completions", status="502"}', values: 0+10x20}
      - {series: 'kvrouter_http_requests_total{job="good", route="/v1/completions", status="200"}', values: 0+66x20}
      - {series: 'kvrouter_http_requests_total{job="good", route="/v1/completions", status="400"}', values: 0+20x20}
      - {series: 'kvrouter_http_requests_total{job="good", route="/v1/completions", status="501"}', values: 0+10x20}
      - {series: 'kvrouter_http_requests_total{job="good", route="/v1/completions", status="502"}', values: 0+4x20}
      - {series: 'kvrouter_http_requests_total{job="good", route="/ready", status="503"}', values: 0+60x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="KvrouterErrors", severity="critical", job="bad"}', value: 1}

  - name: a tenth of one model's first tokens are late
    interval: 1m
    input_series:
      - *scraped
      - {series: 'kvrouter_time_to_first_token_seconds_bucket{model="slow", le="5.0"}', values: 0+90x20}
      - {series: 'kvrouter_time_to_first_token_seconds_bucket{model="slow", le="10.0"}', values: 0+100x20}
      - {series: 'kvrouter_time_to_first_token_seconds_bucket{model="slow", le="+Inf"}', values: 0+100x20}
      - {series: 'kvrouter_time_to_first_token_seconds_bucket{model="fast", le="5.0"}', values: 0+97x20}
      - {series: 'kvrouter_time_to_first_token_seconds_bucket{model="fast", le="10.0"}', values: 0+100x20}
      - {series: 'kvrouter_time_to_first_token_seconds_bucket{model="fast", le="+Inf"}', values: 0+100x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="KvrouterSlowFirstToken", severity="warning", model="slow"}', value: 1}

  - name: shedding goes on, or was one burst
    interval: 1m
    input_series:
      - *scraped
      - {series: 'kvrouter_shed_total{reason="decode_full"}', values: 0+3x20}
      - {series: 'kvrouter_shed_total{reason="ttft_target"}', values: 0x6 500x13}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="KvrouterShedding", severity="warning", reason="decode_full"}', value: 1}

  - name: one replica loses Redis
    interval: 1m
    input_series:
      - *scraped
      - {series: 'kvrouter_store_state{job="bad", instance="a", state="ok"}', values: 1x20}
      - {series: 'kvrouter_store_state{job="bad", instance="b", state="ok"}', values: 1x4 0x15}
      - {series: 'kvrouter_store_state{job="good", instance="a", state="ok"}', values: 1x6 0 0 1x11}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="KvrouterStoreDown", severity="warning", job="bad"}', value: 1}

  - name: warnings stand
    interval: 1m
    input_series:
      - *scraped
      - {series: 'kvrouter_worker_warning{instance="a", worker="w", reason="no_match"}', values: 1x20}
      - {series: 'kvrouter_worker_warning{instance="b", worker="w", reason="no_match"}', values: 1x20}
      - {series: 'kvrouter_worker_warning{instance="b", worker="w", reason="hits_mispredicted"}', values: 1x20}
      - {series: 'kvrouter_worker_warning{instance="a", worker="last", reason="hung"}', values: 1x20}
      - {series: 'kvrouter_worker_warning{instance="a", worker="out", reason="hung"}', values: 1x20}
      - {series: 'kvrouter_worker_state{instance="a", worker="out", state="down"}', values: 0x12 1x7}
      - {series: 'kvrouter_worker_warning{instance="a", worker="quiet", reason="no_events"}', values: 1x20}
      - {series: 'kvrouter_worker_warning{instance="a", worker="brief", reason="hits_mispredicted"}', values: 1x9 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="KvrouterWorkerWarning", severity="warning", worker="w", reason="no_match"}', value: 1}
          - {labels: '{alertname="KvrouterWorkerWarning", severity="warning", worker="last", reason="hung"}', value: 1}
          - {labels: '{alertname="KvrouterHitsMispredicted", severity="warning", worker="w"}', value: 1}

  - name: an index is cleared again and again, and another twice as both replicas see
    interval: 1m
    input_series:
      - *scraped
      - {series: 'kvrouter_index_resets_total{instance="a", worker="lossy", rank="0", reason="gap"}', values: 0x9 1x9 2x20}
      - {series: 'kvrouter_index_resets_total{instance="a", worker="lossy", rank="0", reason="link_lost"}', values: 0x24 1x15}
      - {series: 'kvrouter_index_resets_total{instance="a", worker="twice", rank="0", reason="gap"}', values: 0x9 1x9 2x20}
      - {series: 'kvrouter_index_resets_total{instance="b", worker="twice", rank="0", reason="gap"}', values: 0x9 1x9 2x20}
      - {series: 'kvrouter_index_resets_total{instance="a", worker="restarted", rank="0", reason="restart"}', values: 0+1x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 24m, exp_samples: []}
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="KvrouterIndexResets", severity="warning", worker="lossy"}', value: 1}

  - name: prompts have no tokens
    interval: 1m
    input_series:
      - *scraped
      - {series: 'kvrouter_tokenized_total{job="bad", source="none"}', values: 0+30x20}
      - {series: 'kvrouter_tokenized_total{job="bad", source="local"}', values: 0+70x20}
      - {series: 'kvrouter_tokenized_total{job="good", source="none"}', values: 0+10x20}
      - {series: 'kvrouter_tokenized_total{job="good", source="local"}', values: 0+90x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="KvrouterRoutingByLoad", severity="warning", job="bad"}', value: 1}

  - name: KV memory is full
    interval: 1m
    input_series:
      - *scraped
      - {series: 'kv_cache_usage_perc{instance="a", worker="full", engine_kind="vllm"}', values: 0.98x20}
      - {series: 'kv_cache_usage_perc{instance="a", worker="busy", engine_kind="sglang"}', values: 0.9x20}
      - {series: 'kv_cache_usage_perc{instance="b", worker="full", engine_kind="vllm"}', values: 0.98x20}
      - {series: 'kv_cache_usage_perc{instance="b", worker="busy", engine_kind="sglang"}', values: 0.9x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="KvrouterKvMemoryFull", severity="warning", worker="full"}', value: 1}

  - name: retractions are not doubled by a second replica
    interval: 1m
    input_series:
      - *scraped
      - {series: 'num_retracted_requests_total{instance="a", worker="often", engine_kind="sglang"}', values: 0+6x20}
      - {series: 'num_retracted_requests_total{instance="a", worker="seldom", engine_kind="vllm"}', values: 0+2x20}
      - {series: 'num_retracted_requests_total{instance="b", worker="often", engine_kind="sglang"}', values: 0+6x20}
      - {series: 'num_retracted_requests_total{instance="b", worker="seldom", engine_kind="vllm"}', values: 0+2x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="KvrouterRetractions", severity="warning", worker="often"}', value: 1}

  - name: the last decode pod is deleted
    interval: 1m
    input_series:
      - *scraped
      - {series: 'kvrouter_discovery_up{instance="a", source="config"}', values: 1x20}
      - {series: 'kvrouter_discovery_up{instance="a", source="prefill_selector"}', values: 1x20}
      - {series: 'kvrouter_discovery_up{instance="a", source="decode_selector"}', values: 1x20}
      - {series: 'kvrouter_worker_state{instance="a", worker="p", role="prefill", state="ready"}', values: 1x20}
      - {series: 'kvrouter_worker_state{instance="a", worker="d", role="decode", state="ready"}', values: 1x4 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: []}
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="KvrouterNoReadyWorker", severity="critical", role="decode"}', value: 1}

  - name: the last pod of a pool is deleted
    interval: 1m
    input_series:
      - *scraped
      - {series: 'kvrouter_discovery_up{instance="a", source="inference_pool"}', values: 1x20}
      - {series: 'kvrouter_worker_state{instance="a", worker="w", role="worker", state="ready"}', values: 1x4 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: []}
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="KvrouterNoReadyWorker", severity="critical", role="any"}', value: 1}

  - name: one replica refuses its config file, and pods are skipped
    interval: 1m
    input_series:
      - *scraped
      - {series: 'kvrouter_discovery_up{instance="a", source="config"}', values: 1x20}
      - {series: 'kvrouter_discovery_up{instance="b", source="config"}', values: 1x9 0x10}
      - {series: 'kvrouter_discovery_skipped_pods{instance="a", reason="no_address"}', values: 3x20}
      - {series: 'kvrouter_discovery_skipped_pods{instance="a", reason="bad_annotation"}', values: 1x20}
      - {series: 'kvrouter_discovery_skipped_pods{instance="a", reason="address_taken"}', values: 1x4 0x15}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="KvrouterDiscoveryDown", severity="warning", source="config"}', value: 1}
          - {labels: '{alertname="KvrouterPodsSkipped", severity="warning", reason="bad_annotation"}', value: 1}

  - name: transfers keep failing, or one did
    interval: 1m
    input_series:
      - *scraped
      - {series: 'kv_transfer_failures_total{instance="a", worker="broken", engine_kind="vllm"}', values: 0+1x20}
      - {series: 'kv_transfer_failures_total{instance="a", worker="once", engine_kind="sglang"}', values: 0x9 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="KvrouterTransfersFailing", severity="warning", worker="broken"}', value: 1}

  - name: a ready worker has no metrics
    interval: 1m
    input_series:
      - *scraped
      - {series: 'kvrouter_engine_scrape_up{instance="a", worker="mute"}', values: 0x20}
      - {series: 'kvrouter_worker_state{instance="a", worker="mute", role="worker", state="ready"}', values: 1x20}
      - {series: 'kvrouter_engine_scrape_up{instance="a", worker="heard"}', values: 1x20}
      - {series: 'kvrouter_worker_state{instance="a", worker="heard", role="worker", state="ready"}', values: 1x20}
      - {series: 'kvrouter_engine_scrape_up{instance="a", worker="away"}', values: 0x20}
      - {series: 'kvrouter_worker_state{instance="a", worker="away", role="worker", state="ready"}', values: 0x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="KvrouterEngineMetricsMissing", severity="info", worker="mute"}', value: 1}

  - name: evicted tokens are computed again
    interval: 1m
    input_series:
      - *scraped
      - {series: 'kvrouter_kv_missed_tokens_total{job="small", tier="device", outcome="recomputed"}', values: 0+30x40}
      - {series: 'kvrouter_kv_age_tokens_total{job="small", event="hit", tier="device"}', values: 0+100x40}
      - {series: 'kvrouter_kv_age_tokens_total{job="small", event="evict", tier="device"}', values: 0+900x40}
      - {series: 'kvrouter_kv_missed_tokens_total{job="hitless", tier="device", outcome="recomputed"}', values: 0+30x40}
      - {series: 'kvrouter_kv_missed_tokens_total{job="ample", tier="device", outcome="recomputed"}', values: 0+20x40}
      - {series: 'kvrouter_kv_missed_tokens_total{job="ample", tier="device", outcome="loaded"}', values: 0+50x40}
      - {series: 'kvrouter_kv_age_tokens_total{job="ample", event="hit", tier="device"}', values: 0+100x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 30m, exp_samples: []}
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="KvrouterCacheTooSmall", severity="info", job="small", tier="device"}', value: 1}
          - {labels: '{alertname="KvrouterCacheTooSmall", severity="info", job="hitless", tier="device"}', value: 1}
