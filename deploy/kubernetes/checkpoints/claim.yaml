apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: turnbridge-checkpoints
spec:
  accessModes: [ReadWriteMany] # add a storageClassName if the default class cannot share a volume between nodes
  resources:
    requests: { storage: 200Gi }
