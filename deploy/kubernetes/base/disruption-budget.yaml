apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sircplus
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: sircplus
