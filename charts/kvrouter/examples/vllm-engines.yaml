# Two prefill engines and one decode engine on NIXL, a GPU each, for vllm-values.yaml.
# The router drains a pod as soon as it is deleted, and moves its streams halfway through the grace period. The
# preStop hook keeps the engine running until after that.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-prefill
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm, role: prefill}
  template:
    metadata:
      labels: {app: vllm, role: prefill}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      containers:
        - name: engine
          image: vllm/vllm-openai:v0.32.0
          command: [vllm, serve]
          args:
            - Qwen/Qwen3-0.6B
            - --port=8000
            - --enable-prefix-caching
            - --enable-prompt-tokens-details
            - '--kv-events-config={"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'
            - '--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_producer"}'
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports: [{name: http, containerPort: 8000}]
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, "120"]}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-decode
spec:
  replicas: 1
  selector:
    matchLabels: {app: vllm, role: decode}
  template:
    metadata:
      labels: {app: vllm, role: decode}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      containers:
        - name: engine
          image: vllm/vllm-openai:v0.32.0
          command: [vllm, serve]
          args:
            - Qwen/Qwen3-0.6B
            - --port=8000
            - --enable-prefix-caching
            - --enable-prompt-tokens-details
            - '--kv-events-config={"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'
            - '--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_consumer"}'
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports: [{name: http, containerPort: 8000}]
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, "120"]}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
