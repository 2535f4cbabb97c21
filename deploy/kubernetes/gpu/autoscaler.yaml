# A full GPU does not show in CPU use, but the queue grows. This metric needs an adapter that offers
# Prometheus's series to Kubernetes; without one, the fleet grows by CPU use and never shrinks.
- op: add
  path: /spec/metrics/-
  value:
    type: Pods
    pods:
      metric:
        name: sircplus_queue_images
      target:
        type: AverageValue
        averageValue: "64"
- op: replace
  path: /spec/maxReplicas
  value: 8
