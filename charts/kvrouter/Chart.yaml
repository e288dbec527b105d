apiVersion: v2
name: kvrouter
description: A KV-cache-aware front door for vLLM and SGLang fleets
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
keywords: [llm, inference, vllm, sglang, kv-cache]
