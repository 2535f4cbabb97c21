apiVersion: 1
providers:
  - name: sircplus
    type: file
    options:
      path: /etc/grafana/dashboards
