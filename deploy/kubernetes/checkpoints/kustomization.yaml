# A volume that the trainer writes checkpoints to, and every engine reads at /checkpoints.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources: [claim.yaml]

patches:
  - patch: |-
      apiVersion: apps/v1
      kind: StatefulSet
      metadata: { name: turnbridge }
      spec:
        template:
          spec:
            initContainers:
              - name: engine
                volumeMounts:
                  - { name: checkpoints, mountPath: /checkpoints, readOnly: true }
            volumes:
              - { name: checkpoints, persistentVolumeClaim: { claimName: turnbridge-checkpoints, readOnly: true } }
