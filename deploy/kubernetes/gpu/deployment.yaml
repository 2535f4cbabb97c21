apiVersion: apps/v1
kind: Deployment
metadata:
  name: sircplus
spec:
  strategy:
    rollingUpdate:
      maxSurge: 1 # an update needs this many spare GPUs
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: sircplus
          image: sircplus-serving-cuda:0.2.0
          # Decoding stays on the CPU, so a GPU needs several cores to feed it.
          resources:
            requests: {cpu: "8", memory: 12Gi, nvidia.com/gpu: "1"}
            limits: {cpu: "8", memory: 12Gi, nvidia.com/gpu: "1"}
