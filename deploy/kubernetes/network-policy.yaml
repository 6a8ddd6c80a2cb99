# vLLM's routes for pausing and loading weights take no key, so only the trainer and the replicas may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: turnbridge
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: turnbridge }
  policyTypes: [Ingress]
  ingress:
    # The bridge checks keys itself. HAProxy and Prometheus come in here.
    - ports:
        - { port: 8400, protocol: TCP }
    # Every port, since NCCL picks its own. It also passes the weights on from one engine to the next.
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: trainer }
        - podSelector:
            matchLabels: { app.kubernetes.io/name: turnbridge }
