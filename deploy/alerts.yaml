# Prometheus alert rules. Load them with `rule_files`, or set the chart's `alerts.enabled`.
groups:
  - name: rbacd
    rules:
      - alert: RbacdConfigurationRejected
        expr: sum(increase(rbacd_nacks_total[10m])) > 0 or sum(rbacd_proxies{state="ERROR"}) > 0
        labels: { severity: critical }
        annotations:
          summary: A proxy rejected its configuration and still enforces older policy.
          description: "`rbacd status --kube` names the proxy and gives Envoy's reason."
      - alert: RbacdProxiesStale
        expr: sum by (state) (rbacd_proxies{state=~"STALE|NOT SENT"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: For 10 minutes some proxy has been {{ $labels.state }}.
          description: Such proxies may not enforce the current policy. `rbacd status --kube` names them.
      # Sooner, because rbacd forgets such a proxy after five minutes. One that moved or whose Pod ended does not count.
      - alert: RbacdProxiesStale
        expr: sum by (state) (rbacd_proxies{state="DISCONNECTED"}) > 0
        for: 3m
        labels: { severity: warning }
        annotations:
          summary: For 3 minutes some proxy has been {{ $labels.state }}.
          description: Such proxies may not enforce the current policy. `rbacd status --kube` names them.
      - alert: RbacdWorkloadsUnprotected
        expr: max by (gap) (rbacd_unprotected_workloads) > 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: Policies select {{ $value }} workloads that no proxy guards ({{ $labels.gap }}).
          description: Every request to them passes. `rbacd status --kube` names each, with its cause and remedy.
      - alert: RbacdSourceUnhealthy
        expr: rbacd_source_healthy == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot read its policies, so edits do not reach its proxies."
          description: Its log gives the cause.
      - alert: RbacdRootCertificateExpiring
        expr: rbacd_certificate_expiry_timestamp_seconds{certificate=~"root|issuer"} - time() < 30 * 86400
        labels: { severity: warning }
        annotations:
          summary: The CA's {{ $labels.certificate }} certificate ends within 30 days.
          description: Replace it before then, or all mTLS stops.
      - alert: RbacdRevocationListExpiring
        expr: rbacd_certificate_expiry_timestamp_seconds{certificate="crl"} - time() < 86400
        labels: { severity: warning }
        annotations:
          summary: A revocation list in ca-crl.pem ends within a day.
          description: Replace it before then, or Envoy refuses every certificate of that CA.
      - alert: RbacdCertificateExpiring
        expr: rbacd_certificate_expiry_timestamp_seconds - time() < 3600
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The {{ $labels.certificate }} certificate of {{ $labels.instance }} ends within an hour.
          description: Its log says why it was not renewed.
      - alert: RbacdCaSecretUnusable
        expr: rbacd_ca_secret_usable == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The CA's Secret is missing or cannot be used. Running replicas keep the previous CA, and new ones cannot start.
          description: The log of {{ $labels.instance }} says what is wrong with it.
      - alert: RbacdDown
        expr: absent(rbacd_source_healthy)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No rbacd replica is being scraped.
          description: While none runs, policy is frozen, meshed Pods cannot start and certificates run out.
