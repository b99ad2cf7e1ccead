# Only the first rule depends on the name of the scrape job.
groups:
  - name: pglockorder
    rules:
      - alert: PglockorderDown
        expr: up{job="pglockorder"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: The proxy does not answer scrapes.}

      - alert: PglockorderUpstreamDown
        expr: pglockorder_upstream_up == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: PostgreSQL does not answer the proxy's own connection.}

      - alert: PglockorderRefusingConnections
        expr: increase(pglockorder_refused_connections_total{reason=~"limit|upstream"}[5m]) > 0
        labels: {severity: critical}
        annotations: {summary: "Clients are turned away: {{ $labels.reason }}."}

      # A series of violations begins at its first event, which increase() alone would miss.
      - alert: PglockorderRejectingStatements
        expr: |
          count by (job, rule, table) (
            increase(pglockorder_violations_total{action="reject"}[10m]) > 0
            or (pglockorder_violations_total{action="reject"} unless last_over_time(pglockorder_violations_total[1h] offset 10m))
          )
        labels: {severity: warning}
        annotations: {summary: "Statements on {{ $labels.table }} fail with LK001 for {{ $labels.rule }}."}

      - alert: PglockorderDeadlocks
        expr: sum by (job) (increase(pglockorder_deadlocks_total[10m])) > 5
        labels: {severity: warning}
        annotations: {summary: More than five deadlocks in ten minutes.}

      - alert: PglockorderRetryStorm
        expr: sum by (job) (increase(pglockorder_deadlock_victim_retries_total[5m])) > 10
        labels: {severity: warning}
        annotations: {summary: Deadlock victims keep coming back as victims.}

      - alert: PglockorderMigrationBlocked
        expr: sum by (job) (increase(pglockorder_ddl_lock_timeouts_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: DDL keeps timing out. The log names its blockers.}

      - alert: PglockorderReloadFailed
        expr: increase(pglockorder_config_reload_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: A reload kept the old config. The same file would fail a restart.}

      - alert: PglockorderCatalogUnreadable
        expr: increase(pglockorder_catalog_load_failures_total[2m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: A catalog cannot be read; locks may go unchecked.}

      - alert: PglockorderAnalysisPanicked
        expr: increase(pglockorder_analysis_panics_total[1h]) > 0
        labels: {severity: warning}
        annotations: {summary: A bug turned analysis off for a connection.}

      - alert: PglockorderStateNotSaved
        expr: increase(pglockorder_state_save_failures_total[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The state file cannot be written, so a restart would lose the audit."}

      - alert: PglockorderCannotWatchLocks
        expr: pglockorder_monitor_up == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The lock monitor cannot run, so guard leaves deadlocks to PostgreSQL."}

      - alert: PglockorderLongLockWaits
        expr: sum(increase(pglockorder_lock_waits_total[5m])) > 20
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Many statements wait over a second for a lock. The admin page has the root blockers."}

      - alert: PglockorderMemoryBudgetSpent
        expr: pglockorder_memory_budget_used_bytes > 0.9 * pglockorder_memory_budget_bytes
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The memory budget is nearly spent; past it, traffic is not analysed."}

      - alert: PglockorderWorkPanicked
        expr: sum(increase(pglockorder_panics_total[1h])) > 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "A bug stopped some background work. The log has its stack."}
