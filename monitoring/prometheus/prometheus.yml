global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - rules.yml

scrape_configs:
  # The rules and the dashboard look for this job name.
  - job_name: sircplus
    static_configs:
      - targets: ["service:8080"]
