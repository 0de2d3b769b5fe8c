rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: one server is enough, and a short restart passes
    interval: 1m
    input_series:
      - series: seedbank_serving{job="seedbank", instance="a"}
        values: 1 0 1 1 0 0 0
      - series: seedbank_serving{job="seedbank", instance="b"}
        values: 0 0 0 0 0 0 0
    alert_rule_test:
      - {alertname: SeedbankUnavailable, eval_time: 1m, exp_alerts: []}
      - {alertname: SeedbankUnavailable, eval_time: 3m, exp_alerts: []}
      - alertname: SeedbankUnavailable
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No seedbank server is serving.
              runbook: docs/operating.md#alerts

  - name: a server that is gone counts as not serving
    interval: 1m
    input_series:
      - series: seedbank_serving{job="seedbank", instance="a"}
        values: 1 stale
    alert_rule_test:
      - alertname: SeedbankUnavailable
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No seedbank server is serving.
              runbook: docs/operating.md#alerts

  - name: unreachable, and without quorum
    interval: 1m
    input_series:
      - series: up{job="seedbank", instance="a"}
        values: 0+0x9
      - series: up{job="seedbank", instance="b"}
        values: 1+0x9
      - series: up{job="seedbank", instance="c"}
        values: 1+0x9
      - series: seedbank_serving{job="seedbank", instance="b"}
        values: 0+0x9
      - series: seedbank_serving{job="seedbank", instance="c"}
        values: 1+0x9
    alert_rule_test:
      - {alertname: SeedbankServerDown, eval_time: 4m, exp_alerts: []}
      - alertname: SeedbankServerDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: seedbank, instance: a, severity: warning}
            exp_annotations:
              summary: a is unreachable, or cut off from etcd.
              runbook: docs/operating.md#alerts
          - exp_labels: {job: seedbank, instance: b, severity: warning}
            exp_annotations:
              summary: b is unreachable, or cut off from etcd.
              runbook: docs/operating.md#alerts

  - name: one failed commit passes
    interval: 1m
    input_series:
      - series: seedbank_commit_failures_total{job="seedbank", instance="a"}
        values: 0+1x20
      - series: seedbank_commit_failures_total{job="seedbank", instance="b"}
        values: 0 1+0x20
    alert_rule_test:
      - alertname: SeedbankCommitsFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: seedbank, instance: a, severity: critical}
            exp_annotations:
              summary: a keeps failing to commit.
              runbook: docs/operating.md#alerts

  - name: probes hide no errors, and the caller's mistakes are none
    interval: 1m
    input_series:
      - series: seedbank_requests_total{job="seedbank", instance="a", method="JoinRun", code="UNAVAILABLE"}
        values: 0+1x20
      - series: seedbank_requests_total{job="seedbank", instance="a", method="JoinRun", code="OK"}
        values: 0+9x20
      - series: seedbank_requests_total{job="seedbank", instance="a", method="Check", code="OK"}
        values: 0+99x20
      - series: seedbank_requests_total{job="seedbank", instance="b", method="GetRun", code="NOT_FOUND"}
        values: 0+9x20
      - series: seedbank_requests_total{job="seedbank", instance="b", method="GetRun", code="INTERNAL"}
        values: 0+1x20
      - series: seedbank_requests_total{job="seedbank", instance="b", method="GetRun", code="OK"}
        values: 0+90x20
    alert_rule_test:
      - alertname: SeedbankErrors
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: seedbank, instance: a, severity: critical}
            exp_annotations:
              summary: a fails over 5% of calls through no fault of the caller.
              runbook: docs/operating.md#alerts

  - name: one burst at a limit passes
    interval: 1m
    input_series:
      - series: seedbank_requests_total{job="seedbank", instance="a", method="Sample", code="RESOURCE_EXHAUSTED"}
        values: 0+1x20
      - series: seedbank_requests_total{job="seedbank", instance="b", method="Sample", code="RESOURCE_EXHAUSTED"}
        values: 0 500+0x20
    alert_rule_test:
      - alertname: SeedbankLimitReached
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: seedbank, instance: a, severity: warning}
            exp_annotations:
              summary: a keeps refusing calls at one of its limits.
              runbook: docs/operating.md#alerts

  - name: one mistyped token passes
    interval: 1m
    input_series:
      - series: seedbank_requests_total{job="seedbank", instance="a", method="JoinRun", code="UNAUTHENTICATED"}
        values: 0+1x20
      - series: seedbank_requests_total{job="seedbank", instance="b", method="JoinRun", code="UNAUTHENTICATED"}
        values: 0 1+0x20
    alert_rule_test:
      - alertname: SeedbankAccessRefused
        eval_time: 17m
        exp_alerts:
          - exp_labels: {job: seedbank, instance: a, severity: warning}
            exp_annotations:
              summary: a keeps refusing a caller's token.
              runbook: docs/operating.md#alerts

  - name: a long checkpoint is not slow
    interval: 1m
    input_series:
      - series: seedbank_request_duration_seconds_bucket{job="seedbank", instance="a", le="0.2048", method="ReserveStream"}
        values: 0+90x20
      - series: seedbank_request_duration_seconds_bucket{job="seedbank", instance="a", le="1.6384", method="ReserveStream"}
        values: 0+100x20
      - series: seedbank_request_duration_seconds_bucket{job="seedbank", instance="a", le="+Inf", method="ReserveStream"}
        values: 0+100x20
      - series: seedbank_request_duration_seconds_bucket{job="seedbank", instance="b", le="0.2048", method="ReserveStream"}
        values: 0+100x20
      - series: seedbank_request_duration_seconds_bucket{job="seedbank", instance="b", le="1.6384", method="ReserveStream"}
        values: 0+100x20
      - series: seedbank_request_duration_seconds_bucket{job="seedbank", instance="b", le="+Inf", method="ReserveStream"}
        values: 0+100x20
      - series: seedbank_request_duration_seconds_bucket{job="seedbank", instance="b", le="0.2048", method="Checkpoint"}
        values: 0+0x20
      - series: seedbank_request_duration_seconds_bucket{job="seedbank", instance="b", le="1.6384", method="Checkpoint"}
        values: 0+100x20
      - series: seedbank_request_duration_seconds_bucket{job="seedbank", instance="b", le="+Inf", method="Checkpoint"}
        values: 0+100x20
    alert_rule_test:
      - alertname: SeedbankSlowReservations
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: seedbank, instance: a, severity: warning}
            exp_annotations:
              summary: a takes more than 250 ms for over 1% of reservations.
              runbook: docs/operating.md#alerts

  - name: a slow disk
    interval: 1m
    input_series:
      - series: seedbank_sync_duration_seconds_bucket{job="seedbank", instance="a", le="0.0512"}
        values: 0+90x20
      - series: seedbank_sync_duration_seconds_bucket{job="seedbank", instance="a", le="1.6384"}
        values: 0+100x20
      - series: seedbank_sync_duration_seconds_bucket{job="seedbank", instance="a", le="+Inf"}
        values: 0+100x20
      - series: seedbank_sync_duration_seconds_bucket{job="seedbank", instance="b", le="0.0512"}
        values: 0+100x20
      - series: seedbank_sync_duration_seconds_bucket{job="seedbank", instance="b", le="1.6384"}
        values: 0+100x20
      - series: seedbank_sync_duration_seconds_bucket{job="seedbank", instance="b", le="+Inf"}
        values: 0+100x20
    alert_rule_test:
      - alertname: SeedbankSlowCommits
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: seedbank, instance: a, severity: warning}
            exp_annotations:
              summary: a waits more than 100 ms for its disk or etcd in over 1% of commits.
              runbook: docs/operating.md#alerts

  - name: a queue that empties passes
    interval: 1m
    input_series:
      - series: seedbank_queue_depth{job="seedbank", instance="a"}
        values: 40000+0x9
      - series: seedbank_queue_depth{job="seedbank", instance="b"}
        values: 40000 40000 0 40000+0x9
    alert_rule_test:
      - alertname: SeedbankQueueFilling
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: seedbank, instance: a, severity: warning}
            exp_annotations:
              summary: a has over 32,768 calls waiting for a commit.
              runbook: docs/operating.md#alerts

  - name: a certificate is reported a week ahead, and a server without one never
    interval: 1m
    input_series:
      # A week and ten minutes after the test's start.
      - series: seedbank_certificate_expiry_timestamp_seconds{job="seedbank", instance="a"}
        values: 605400+0x11
      - series: seedbank_certificate_expiry_timestamp_seconds{job="seedbank", instance="b"}
        values: NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN
    alert_rule_test:
      - {alertname: SeedbankCertificateExpiring, eval_time: 9m, exp_alerts: []}
      - alertname: SeedbankCertificateExpiring
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: seedbank, instance: a, severity: warning}
            exp_annotations:
              summary: a has a certificate that has expired, or will within a week.
              runbook: docs/operating.md#alerts

  - name: one failed handshake passes
    interval: 1m
    input_series:
      - series: seedbank_tls_handshake_failures_total{job="seedbank", instance="a"}
        values: 0+1x12
      - series: seedbank_tls_handshake_failures_total{job="seedbank", instance="b"}
        values: 0 1+0x11
    alert_rule_test:
      - alertname: SeedbankHandshakesFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: seedbank, instance: a, severity: warning}
            exp_annotations:
              summary: TLS handshakes with a keep failing.
              runbook: docs/operating.md#alerts

  - name: a reload that is mended at once passes
    interval: 1m
    input_series:
      - series: seedbank_reload_failed{job="seedbank", instance="a"}
        values: 1+0x6
      - series: seedbank_reload_failed{job="seedbank", instance="b"}
        values: 1 1 0+0x4
    alert_rule_test:
      - {alertname: SeedbankReloadFailed, eval_time: 1m, exp_alerts: []}
      - alertname: SeedbankReloadFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: seedbank, instance: a, severity: warning}
            exp_annotations:
              summary: a could not reload, and still uses its old tokens and certificates.
              runbook: docs/operating.md#alerts

  - name: a disk that gets room again passes
    interval: 1m
    input_series:
      - series: seedbank_disk_full{job="seedbank", instance="a"}
        values: 1+0x5
      - series: seedbank_disk_full{job="seedbank", instance="b"}
        values: 1 0+0x4
    alert_rule_test:
      - alertname: SeedbankDiskFull
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: seedbank, instance: a, severity: critical}
            exp_annotations:
              summary: a has a full disk, and refuses to store more.
              runbook: docs/operating.md#alerts

  - name: a cluster that has gone idle still has a quota
    interval: 1m
    input_series:
      - series: seedbank_store_size_bytes{job="seedbank", instance="a"}
        values: 1700000000+0x9 1800000000+0x9
      - series: seedbank_build_info{job="seedbank", instance="a", store="etcd"}
        values: 1+0x19
    alert_rule_test:
      - {alertname: SeedbankEtcdNearQuota, eval_time: 9m, exp_alerts: []}
      - alertname: SeedbankEtcdNearQuota
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: seedbank, severity: warning}
            exp_annotations:
              summary: etcd's database is past 80% of its quota, at which it refuses all writes.
              runbook: docs/operating.md#alerts

  - name: a single server has no quota
    interval: 1m
    input_series:
      - series: seedbank_store_size_bytes{job="seedbank", instance="a"}
        values: 3000000000+0x9
      - series: seedbank_build_info{job="seedbank", instance="a", store="embedded"}
        values: 1+0x9
    alert_rule_test:
      - {alertname: SeedbankEtcdNearQuota, eval_time: 9m, exp_alerts: []}

  - name: backups stop, on the one server that has a schedule
    interval: 30s
    input_series:
      - series: seedbank_last_backup_timestamp_seconds{job="seedbank", instance="a"}
        values: 0+30x20 600+0x100
      - series: seedbank_backup_interval_seconds{job="seedbank", instance="a"}
        values: 300+0x121
      - series: seedbank_last_backup_timestamp_seconds{job="seedbank", instance="b"}
        values: 0+0x121
      - series: seedbank_backup_interval_seconds{job="seedbank", instance="b"}
        values: 0+0x121
    alert_rule_test:
      - {alertname: SeedbankBackupOld, eval_time: 30m, exp_alerts: []}
      - alertname: SeedbankBackupOld
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: seedbank, severity: warning}
            exp_annotations:
              summary: The last scheduled backup is 30m 0s old.
              runbook: docs/operating.md#alerts

  - name: a server without a schedule has no old backup
    interval: 1m
    input_series:
      - series: seedbank_last_backup_timestamp_seconds{job="seedbank", instance="a"}
        values: 0+0x30
      - series: seedbank_backup_interval_seconds{job="seedbank", instance="a"}
        values: 0+0x30
    alert_rule_test:
      - {alertname: SeedbankBackupOld, eval_time: 30m, exp_alerts: []}
