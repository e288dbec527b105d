# Two prefill engines and one decode engine, a GPU each, for sglang-values.yaml. They transfer over TCP, which
# any cluster has; with RDMA, the backend is `mooncake`.
# The router drains a pod as soon as it is deleted, and moves its streams halfway through the grace period. The
# preStop hook keeps the engine running until after that.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sglang-prefill
spec:
  replicas: 2
  selector:
    matchLabels: {app: sglang, role: prefill}
  template:
    metadata:
      labels: {app: sglang, role: prefill}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      containers:
        - name: engine
          image: lmsysorg/sglang:v1.0.1
          command: [python3, -m, sglang.launch_server]
          args:
            - --model-path=Qwen/Qwen3-0.6B
            - --host=0.0.0.0
            - --port=8000
            - --page-size=16
            - --enable-cache-report
            - --enable-metrics
            - '--kv-events-config={"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'
            - --disaggregation-transfer-backend=mooncake_tcp
            - --disaggregation-mode=prefill
          ports: [{name: http, containerPort: 8000}]
          readinessProbe:
            httpGet: {path: /ready, port: http}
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
  name: sglang-decode
spec:
  replicas: 1
  selector:
    matchLabels: {app: sglang, role: decode}
  template:
    metadata:
      labels: {app: sglang, role: decode}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      containers:
        - name: engine
          image: lmsysorg/sglang:v1.0.1
          command: [python3, -m, sglang.launch_server]
          args:
            - --model-path=Qwen/Qwen3-0.6B
            - --host=0.0.0.0
            - --port=8000
            - --page-size=16
            - --enable-cache-report
            - --enable-metrics
            - '--kv-events-config={"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'
            - --disaggregation-transfer-backend=mooncake_tcp
            - --disaggregation-mode=decode
          ports: [{name: http, containerPort: 8000}]
          readinessProbe:
            httpGet: {path: /ready, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, "120"]}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
