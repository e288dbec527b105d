# An SGLang prefill/decode fleet, such as that of sglang-engines.yaml. Its event and bootstrap ports are discovered.
discovery:
  prefillSelector: app=sglang,role=prefill
  decodeSelector: app=sglang,role=decode

# The router downloads the model's tokenizer. A gated model needs a token for that.
env:
  - name: HF_TOKEN
    valueFrom:
      secretKeyRef: {name: huggingface, key: token, optional: true}
