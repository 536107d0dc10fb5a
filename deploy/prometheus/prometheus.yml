rule_files:
  - alerts.yml

scrape_configs:
  # Use one target only. Each web process reports the metrics of the entire site, so more targets would duplicate them.
  - job_name: kneemetry
    authorization:
      credentials_file: /etc/prometheus/kneemetry-token
    static_configs:
      - targets: ["127.0.0.1:8000"]
