global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - ../monitoring/alerts.yml

scrape_configs:
  - job_name: turnbridge
    static_configs:
      - targets: ["bridge:8400"]
