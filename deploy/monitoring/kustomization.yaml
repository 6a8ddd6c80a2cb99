apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - pod-monitors.yaml
  - prometheus-rule.yaml

# kube-prometheus-stack picks up only what carries the name of its Helm release.
labels:
  - pairs: { release: kube-prometheus-stack }

configMapGenerator:
  - name: turnbridge-dashboard
    files: [turnbridge.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: { grafana_dashboard: "1" }
