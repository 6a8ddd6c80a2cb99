# Kustomize reads files only below a kustomization, so this one hands them to ../kubernetes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: turnbridge-proxy
    files: [haproxy.cfg, group.lua, key.lua, placement.lua, 503.http]
