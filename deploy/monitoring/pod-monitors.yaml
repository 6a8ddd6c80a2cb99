# The alerts and the dashboard go by the job names, which are these pods' app.kubernetes.io/name.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: turnbridge
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: { app.kubernetes.io/name: turnbridge }
  podMetricsEndpoints:
    - port: bridge
      interval: 15s
      relabelings:
        # The replica's name outlasts the pod's address.
        - { sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance }
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: turnbridge-proxy
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: { app.kubernetes.io/name: turnbridge-proxy }
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      params:
        scope: [global, frontend, backend] # most servers are spare names
