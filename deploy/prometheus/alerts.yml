groups:
  - name: kneemetry
    rules:
      - alert: KneemetryDown
        expr: up{job="kneemetry"} == 0
        for: 5m
        annotations:
          summary: The API or its database does not respond.
      - alert: KneemetryRoleMissing
        expr: sum by (role) (kneemetry_processes) == 0
        for: 5m
        annotations:
          summary: No {{ $labels.role }} process is running.
      - alert: KneemetryBehind
        expr: kneemetry_oldest_job_age_seconds > 1800
        annotations:
          summary: A job in the state {{ $labels.state }} is older than 30 minutes. See the reason on the page of the job.
      - alert: KneemetryDeliveriesDelayed
        expr: kneemetry_deliveries{state="pending"} > 0
        for: 10m
        annotations:
          summary: Deliveries to {{ $labels.destination }} are delayed and will be retried. See the error on the overview page.
      - alert: KneemetryJobsFailed
        expr: kneemetry_jobs{state="failed"} > 0
        annotations:
          summary: Jobs have failed. Fix the cause and retry them.
      - alert: KneemetryDiskFilling
        expr: predict_linear(kneemetry_disk_free_bytes[1d], 3 * 86400) < kneemetry_disk_reserve_bytes
        for: 1h
        annotations:
          summary: Free disk space is predicted to fall below the reserve within three days. Images will then be rejected.
      - alert: KneemetryWithholding
        expr: >
          sum by (analysis) (increase(kneemetry_measurements_total{outcome="withheld"}[1d]))
          / (sum by (analysis) (increase(kneemetry_measurements_total[1d])) > 50) > 0.5
        annotations:
          summary: Most values of {{ $labels.analysis }} were withheld in the last 24 hours. An imaging protocol may have changed.
