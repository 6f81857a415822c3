# For `promtool test rules`. A series has a sample each minute.
rule_files: [../deploy/alerts.yaml]
tests:
  - name: a healthy installation is quiet, also while proxies come and go
    interval: 1m
    input_series:
      - { series: 'rbacd_source_healthy{instance="a"}', values: 1x5 0 0 1x30 }
      - { series: 'rbacd_proxies{instance="a", state="SYNCED"}', values: 40x30 }
      - { series: 'rbacd_proxies{instance="a", state="ERROR"}', values: 0x30 }
      - { series: 'rbacd_proxies{instance="a", state="STALE"}', values: 0 3x5 0 3x5 0x20 }
      - { series: 'rbacd_proxies{instance="a", state="DISCONNECTED"}', values: 0 2 2 0 1 0x30 }
      - { series: 'rbacd_nacks_total{instance="a", type="ecds"}', values: 4x30 }
      - { series: 'rbacd_unprotected_workloads{instance="a", gap="opted-out"}', values: 0 1x5 0x30 }
      - { series: 'rbacd_ca_secret_usable{instance="a"}', values: 1x30 }
      - { series: 'rbacd_certificate_expiry_timestamp_seconds{instance="a", certificate="root"}', values: 3000000x30 }
      - { series: 'rbacd_certificate_expiry_timestamp_seconds{instance="a", certificate="crl"}', values: 100000x30 }
      - { series: 'rbacd_certificate_expiry_timestamp_seconds{instance="a", certificate="server"}', values: 50000x30 }
    promql_expr_test:
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: [] }

  - name: a rejection
    interval: 1m
    input_series:
      - { series: 'rbacd_nacks_total{type="ecds"}', values: 0 0 1x40 }
      - { series: 'rbacd_proxies{state="ERROR"}', values: 0x19 1x20 }
    alert_rule_test:
      - eval_time: 3m
        alertname: RbacdConfigurationRejected
        exp_alerts: &rejected
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: A proxy rejected its configuration and still enforces older policy.
              description: "`rbacd status --kube` names the proxy and gives Envoy's reason."
      - { eval_time: 15m, alertname: RbacdConfigurationRejected }
      - { eval_time: 35m, alertname: RbacdConfigurationRejected, exp_alerts: *rejected }

  - name: a proxy is behind, and another is cut off for the five minutes that it stays listed
    interval: 1m
    input_series:
      - { series: 'rbacd_proxies{instance="a", state="STALE"}', values: 1x20 }
      - { series: 'rbacd_proxies{instance="b", state="DISCONNECTED"}', values: 0 1 1 1 1 1 0x20 }
    alert_rule_test:
      - eval_time: 4m
        alertname: RbacdProxiesStale
        exp_alerts:
          - exp_labels: { severity: warning, state: DISCONNECTED }
            exp_annotations:
              summary: For 3 minutes some proxy has been DISCONNECTED.
              description: &stale Such proxies may not enforce the current policy. `rbacd status --kube` names them.
      - eval_time: 11m
        alertname: RbacdProxiesStale
        exp_alerts:
          - exp_labels: { severity: warning, state: STALE }
            exp_annotations: { summary: For 10 minutes some proxy has been STALE., description: *stale }

  - name: two replicas see the same unprotected workloads
    interval: 1m
    input_series:
      - { series: 'rbacd_unprotected_workloads{instance="a", gap="opted-out"}', values: 2x20 }
      - { series: 'rbacd_unprotected_workloads{instance="b", gap="opted-out"}', values: 2x20 }
    alert_rule_test:
      - eval_time: 11m
        alertname: RbacdWorkloadsUnprotected
        exp_alerts:
          - exp_labels: { severity: critical, gap: opted-out }
            exp_annotations:
              summary: Policies select 2 workloads that no proxy guards (opted-out).
              description: Every request to them passes. `rbacd status --kube` names each, with its cause and remedy.

  - name: a replica loses its source and the CA's Secret, and then ends
    interval: 1m
    input_series:
      - { series: 'rbacd_source_healthy{instance="a"}', values: 0x9 stale }
      - { series: 'rbacd_ca_secret_usable{instance="a"}', values: 0x9 stale }
    alert_rule_test:
      - eval_time: 6m
        alertname: RbacdSourceUnhealthy
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: a cannot read its policies, so edits do not reach its proxies.
              description: Its log gives the cause.
      - eval_time: 6m
        alertname: RbacdCaSecretUnusable
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: The CA's Secret is missing or cannot be used. Running replicas keep the previous CA, and new ones cannot start.
              description: The log of a says what is wrong with it.
      - { eval_time: 12m, alertname: RbacdDown }
      - eval_time: 16m
        alertname: RbacdDown
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No rbacd replica is being scraped.
              description: While none runs, policy is frozen, meshed Pods cannot start and certificates run out.

  - name: certificates run out
    interval: 1m
    input_series:
      - { series: 'rbacd_certificate_expiry_timestamp_seconds{instance="a", certificate="root"}', values: 2000000x10 }
      - { series: 'rbacd_certificate_expiry_timestamp_seconds{instance="a", certificate="crl"}', values: 80000x10 }
      - { series: 'rbacd_certificate_expiry_timestamp_seconds{instance="a", certificate="server"}', values: 3000x10 }
    alert_rule_test:
      - eval_time: 6m
        alertname: RbacdRootCertificateExpiring
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, certificate: root }
            exp_annotations:
              summary: The CA's root certificate ends within 30 days.
              description: Replace it before then, or all mTLS stops.
      - eval_time: 6m
        alertname: RbacdRevocationListExpiring
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, certificate: crl }
            exp_annotations:
              summary: A revocation list in ca-crl.pem ends within a day.
              description: Replace it before then, or Envoy refuses every certificate of that CA.
      - eval_time: 6m
        alertname: RbacdCertificateExpiring
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, certificate: server }
            exp_annotations:
              summary: The server certificate of a ends within an hour.
              description: Its log says why it was not renewed.
