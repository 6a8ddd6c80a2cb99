apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: turnbridge

resources:
  - namespace.yaml
  - secret.yaml
  - statefulset.yaml
  - proxy.yaml
  - network-policy.yaml
  - ../haproxy
  - ../monitoring # needs the Prometheus Operator; remove this line without it

components:
  - checkpoints # needs ReadWriteMany storage; remove this line if the trainer sends weights by NCCL

# The Dockerfile's two targets. Point newName at your registry.
images:
  - { name: turnbridge, newName: turnbridge, newTag: 0.1.0 }
  - { name: turnbridge-vllm, newName: turnbridge-vllm, newTag: 0.1.0 }

replicas:
  - { name: turnbridge, count: 3 }

configMapGenerator:
  - name: turnbridge-settings # any TURNBRIDGE_* setting
    literals:
      - TURNBRIDGE_MODEL=Qwen/Qwen3-VL-30B-A3B-Instruct
      - TURNBRIDGE_WAIT_FOR_POLICY=true # a pod that joins in mid-run must not sample the base model
      - TURNBRIDGE_IDLE_TTL=86400 # a crashed worker never deletes its rollouts
      - TURNBRIDGE_DRAIN_TIMEOUT=600 # keep it under both terminationGracePeriodSeconds
  - name: turnbridge-engine
    files: [engine.yaml]
  - name: turnbridge-proxy
    behavior: merge
    files: [replicas.cfg]
