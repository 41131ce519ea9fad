# Two replicas of one GPU each. docs/deployment.md#kubernetes says what to change.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: aioinfer
spec:
  replicas: 2
  progressDeadlineSeconds: 3600  # a first download outlasts the default of 10 minutes
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # so an update needs no spare GPU
  selector:
    matchLabels: {app: aioinfer}
  template:
    metadata:
      labels: {app: aioinfer}
    spec:
      terminationGracePeriodSeconds: 45  # more than preStop and --shutdown-timeout together
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: aioinfer
          image: registry.example.com/aioinfer:latest
          command: [aioinfer, serve]
          args: [Qwen/Qwen2.5-7B-Instruct, --host=0.0.0.0, --shutdown-timeout=30]
          env:
            - name: AIOINFER_API_KEY
              valueFrom:
                secretKeyRef: {name: aioinfer, key: api-key}
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: TRITON_CACHE_DIR, value: /cache/triton}
            - {name: XDG_CACHE_HOME, value: /cache}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: "1"}
          # /live answers while the model loads, and the server itself ends a start that is stuck.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          # Slower than --startup-timeout, so that the server's own deadline names the cause first.
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 15
          lifecycle:
            preStop:
              sleep: {seconds: 5}  # the Service stops sending before SIGTERM starts the 503s
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: cache, mountPath: /cache}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: cache
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: aioinfer
spec:
  selector: {app: aioinfer}
  ports:
    - {name: http, port: 8000, targetPort: http}
