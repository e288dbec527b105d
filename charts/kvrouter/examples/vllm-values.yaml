# A vLLM prefill/decode fleet, such as that of vllm-engines.yaml.
discovery:
  prefillSelector: app=vllm,role=prefill
  decodeSelector: app=vllm,role=decode

# NIXL needs no more. For another connector, annotate the engines' pods:
#
#   NixlPushConnector    kvrouter/connector: nixl_push
#   MooncakeConnector    kvrouter/connector: mooncake
#                        kvrouter/bootstrap_port: "8998"    on prefill, if it is another
#   LMCacheConnectorV1   kvrouter/connector: lmcache
#                        kvrouter/init_port: "7300"         on decode; one per TP rank, joined by ":"
#                        kvrouter/alloc_port: "7400"        the same
#
# For LMCache, also enable this. On prefill, pd_proxy_host is then the Service NAME-admin, and pd_proxy_port 7500.
lmcache:
  enabled: false

# The router downloads the model's tokenizer. A gated model needs a token for that.
env:
  - name: HF_TOKEN
    valueFrom:
      secretKeyRef: {name: huggingface, key: token, optional: true}
