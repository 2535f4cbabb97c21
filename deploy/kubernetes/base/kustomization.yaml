apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
  - disruption-budget.yaml
  - bundles.yaml
# A change here renames the ConfigMap, and so starts a rolling update.
configMapGenerator:
  - name: sircplus
    literals:
      - SIRCPLUS_BUNDLE=/bundles/current
      - SIRCPLUS_DEVICE=cpu
      - SIRCPLUS_REQUEST_TIMEOUT=60
