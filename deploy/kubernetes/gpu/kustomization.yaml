apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
configMapGenerator:
  - name: sircplus
    behavior: merge
    literals:
      - SIRCPLUS_DEVICE=cuda # a pod without a working GPU never becomes ready
patches:
  - path: deployment.yaml
  - path: autoscaler.yaml
    target:
      kind: HorizontalPodAutoscaler
