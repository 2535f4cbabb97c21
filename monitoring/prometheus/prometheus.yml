global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - rules.yml

scrape_configs:
  # By this job name the rules know a replica that has never answered.
  - job_name: sircplus
    static_configs:
      - targets: ["service:8080"]
