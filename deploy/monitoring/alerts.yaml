# For one server or one cluster, scraped as the job "seedbank" every 30 seconds or more often.
groups:
  - name: seedbank
    rules:
      # Workers retry for 60 seconds by default, so by now jobs are failing.
      - alert: SeedbankUnavailable
        expr: absent(seedbank_serving{job="seedbank"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No seedbank server is serving.
          runbook: docs/operating.md#alerts

      - alert: SeedbankServerDown
        expr: up{job="seedbank"} == 0 or seedbank_serving{job="seedbank"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is unreachable, or cut off from etcd."
          runbook: docs/operating.md#alerts

      # A single server exits when a commit fails, which shows as SeedbankUnavailable.
      - alert: SeedbankCommitsFailing
        expr: increase(seedbank_commit_failures_total{job="seedbank"}[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} keeps failing to commit."
          runbook: docs/operating.md#alerts

      # Probes are left out, since they would water down the errors of a quiet server.
      - alert: SeedbankErrors
        expr: |
          sum by (job, instance) (rate(seedbank_requests_total{job="seedbank", method!~"Check|Watch", code=~"UNAVAILABLE|INTERNAL|UNKNOWN|DATA_LOSS"}[5m]))
          / sum by (job, instance) (rate(seedbank_requests_total{job="seedbank", method!~"Check|Watch"}[5m]))
          > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails over 5% of calls through no fault of the caller."
          runbook: docs/operating.md#alerts

      - alert: SeedbankLimitReached
        expr: sum by (job, instance) (rate(seedbank_requests_total{job="seedbank", code="RESOURCE_EXHAUSTED"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing calls at one of its limits."
          runbook: docs/operating.md#alerts

      - alert: SeedbankAccessRefused
        expr: sum by (job, instance) (rate(seedbank_requests_total{job="seedbank", code=~"UNAUTHENTICATED|PERMISSION_DENIED"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing a caller's token."
          runbook: docs/operating.md#alerts

      # Shorten the week if your certificates last no longer than a month.
      - alert: SeedbankCertificateExpiring
        expr: seedbank_certificate_expiry_timestamp_seconds{job="seedbank"} - time() < 7 * 24 * 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a certificate that has expired, or will within a week."
          runbook: docs/operating.md#alerts

      - alert: SeedbankHandshakesFailing
        expr: rate(seedbank_tls_handshake_failures_total{job="seedbank"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "TLS handshakes with {{ $labels.instance }} keep failing."
          runbook: docs/operating.md#alerts

      - alert: SeedbankReloadFailed
        expr: seedbank_reload_failed{job="seedbank"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not reload, and still uses its old tokens and certificates."
          runbook: docs/operating.md#alerts

      # Reservations alone, since checkpoints wait for their members and transfers for their size.
      - alert: SeedbankSlowReservations
        expr: |
          histogram_quantile(0.99, sum by (job, instance, le) (
            rate(seedbank_request_duration_seconds_bucket{job="seedbank", method=~"ReserveOffsets|ReserveBatch|ReserveStream"}[5m])
          )) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} takes more than 250 ms for over 1% of reservations."
          runbook: docs/operating.md#alerts

      - alert: SeedbankSlowCommits
        expr: histogram_quantile(0.99, rate(seedbank_sync_duration_seconds_bucket{job="seedbank"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} waits more than 100 ms for its disk or etcd in over 1% of commits."
          runbook: docs/operating.md#alerts

      # A store's queue refuses calls at 65,536.
      - alert: SeedbankQueueFilling
        expr: seedbank_queue_depth{job="seedbank"} > 32768
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has over 32,768 calls waiting for a commit."
          runbook: docs/operating.md#alerts

      - alert: SeedbankDiskFull
        expr: seedbank_disk_full{job="seedbank"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has a full disk, and refuses to store more."
          runbook: docs/operating.md#alerts

      # In a cluster, one server's backup serves for all. The time is 0 until there is one.
      - alert: SeedbankBackupOld
        expr: |
          time() - max by (job) (seedbank_last_backup_timestamp_seconds{job="seedbank"})
          > 2 * max by (job) (seedbank_backup_interval_seconds{job="seedbank"} > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The last scheduled backup is {{ $value | humanizeDuration }} old."
          runbook: docs/operating.md#alerts

      # 2 GiB is etcd's default quota.
      - alert: SeedbankEtcdNearQuota
        expr: |
          max by (job) (seedbank_store_size_bytes{job="seedbank"}) > 0.8 * 2 * 1024 ^ 3
          and on (job) seedbank_build_info{job="seedbank", store="etcd"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: etcd's database is past 80% of its quota, at which it refuses all writes.
          runbook: docs/operating.md#alerts
