apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: turnbridge
spec:
  serviceName: turnbridge-replicas
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: turnbridge }
  template:
    metadata:
      labels: { app.kubernetes.io/name: turnbridge }
      annotations: { kubectl.kubernetes.io/default-container: bridge }
    spec:
      enableServiceLinks: false # the Service `turnbridge` would set TURNBRIDGE_PORT to a URL
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 660 # the bridge's drain, then the engine's exit
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        fsGroup: 2000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }

      # A sidecar gets its SIGTERM only when the bridge has drained and exited. It restarts without the bridge.
      initContainers:
        - name: engine
          restartPolicy: Always
          image: turnbridge-vllm
          command: [vllm, serve]
          args:
            - $(MODEL)
            - --config
            - /etc/vllm/engine.yaml
            - --host=0.0.0.0
            - --port=8000
            - --enable-scale-out
            - --logprobs-mode=processed_logprobs
            - --disable-uvicorn-access-log
            - --enable-prompt-tokens-details
            - --weight-transfer-config.backend=nccl
          env:
            - name: MODEL
              valueFrom:
                configMapKeyRef: { name: turnbridge-settings, key: TURNBRIDGE_MODEL }
            - name: VLLM_SERVER_DEV_MODE # the trainer's routes, which take no key: see network-policy.yaml
              value: "1"
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: { name: turnbridge-keys, key: engine-api-key, optional: true }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: turnbridge-keys, key: hf-token, optional: true }
          ports:
            - { name: engine, containerPort: 8000 }
          # Half an hour to load the model. A startupProbe would keep the bridge, and its samples, waiting as long.
          livenessProbe:
            httpGet: { path: /health, port: 8000 }
            initialDelaySeconds: 1800
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 12
            terminationGracePeriodSeconds: 30
          resources:
            requests: { cpu: "8", memory: 48Gi }
            limits: { nvidia.com/gpu: "1" }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: shm, mountPath: /dev/shm }
            - { name: engine-flags, mountPath: /etc/vllm }

      containers:
        - name: bridge
          image: turnbridge
          args: [serve, --engine-url, "http://127.0.0.1:8000"]
          envFrom:
            - configMapRef: { name: turnbridge-settings }
          env:
            - name: TURNBRIDGE_REPLICA # HAProxy finds the pod by this name in a rollout's id
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
            - name: TURNBRIDGE_API_KEY
              valueFrom:
                secretKeyRef: { name: turnbridge-keys, key: api-key }
            - name: TURNBRIDGE_ENGINE_API_KEY
              valueFrom:
                secretKeyRef: { name: turnbridge-keys, key: engine-api-key, optional: true }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: turnbridge-keys, key: hf-token, optional: true }
          ports:
            - { name: bridge, containerPort: 8400 }
          startupProbe:
            httpGet: { path: /healthz, port: bridge }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /healthz, port: bridge }
            timeoutSeconds: 10
            failureThreshold: 6
            terminationGracePeriodSeconds: 30
          readinessProbe:
            httpGet: { path: /readyz, port: bridge }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: { cpu: "2", memory: 8Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            readOnlyRootFilesystem: true
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }

      volumes:
        - { name: tmp, emptyDir: {} }
        - { name: shm, emptyDir: { medium: Memory } }
        - { name: engine-flags, configMap: { name: turnbridge-engine } }

  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 200Gi }
    - metadata: { name: cache }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 200Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: turnbridge-replicas
spec:
  clusterIP: None
  publishNotReadyAddresses: true # a pod that is not ready still serves its samples, and takes weights
  selector: { app.kubernetes.io/name: turnbridge }
  ports:
    - { name: bridge, port: 8400 }
    - { name: engine, port: 8000 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: turnbridge
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: turnbridge }
