# Scraping, for clusters that run the Prometheus Operator.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: sircplus
spec:
  # Makes the job `sircplus`, by which the rules know a replica that has never answered.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: sircplus
  podMetricsEndpoints:
    - port: http
      interval: 15s
