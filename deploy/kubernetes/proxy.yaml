apiVersion: apps/v1
kind: Deployment
metadata:
  name: turnbridge-proxy
spec:
  replicas: 1 # one proxy sees all the load, and every group
  selector:
    matchLabels: { app.kubernetes.io/name: turnbridge-proxy }
  template:
    metadata:
      labels: { app.kubernetes.io/name: turnbridge-proxy }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 660 # the image's stop signal lets requests in flight finish
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        seccompProfile: { type: RuntimeDefault }
      # Leave a lost node at once, rather than after five minutes.
      tolerations:
        - { key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 5 }
        - { key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 5 }
      containers:
        - name: haproxy
          image: haproxy:3.0
          args: [haproxy, -f, /etc/turnbridge/haproxy.cfg, -f, /etc/turnbridge/replicas.cfg]
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
            - { name: REPLICA_DOMAIN, value: turnbridge-replicas.$(NAMESPACE).svc.cluster.local }
            - { name: FRONT_DOOR, value: "0.0.0.0:8400" }
            - { name: PROXY_METRICS, value: "0.0.0.0:8399" }
          ports:
            - { name: front-door, containerPort: 8400 }
            - { name: metrics, containerPort: 8399 }
          livenessProbe:
            httpGet: { path: /healthz, port: front-door }
            timeoutSeconds: 5
          # Not /readyz: samples must pass while no engine is ready.
          readinessProbe:
            httpGet: { path: /healthz, port: front-door }
            initialDelaySeconds: 5 # to find the replicas
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, "15"] # keep accepting until the next pod has taken over
          resources:
            requests: { cpu: "1", memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            readOnlyRootFilesystem: true
          volumeMounts:
            - { name: config, mountPath: /etc/turnbridge }
      volumes:
        - { name: config, configMap: { name: turnbridge-proxy } }
---
apiVersion: v1
kind: Service
metadata:
  name: turnbridge
spec:
  selector: { app.kubernetes.io/name: turnbridge-proxy }
  ports:
    - { name: http, port: 8400, targetPort: front-door }
