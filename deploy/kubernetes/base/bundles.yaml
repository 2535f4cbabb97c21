# Replicas only read it, and whatever publishes bundles writes it. It needs a storage class that
# many nodes can share, such as NFS.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sircplus-bundles
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi
