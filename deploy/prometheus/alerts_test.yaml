# promtool test rules alerts_test.yaml. Samples are a minute apart. An entry without exp_alerts expects silence.
rule_files: [alerts.yaml]
tests:
  - name: Down
    interval: 1m
    input_series:
      - {series: 'up{job="pglockorder"}', values: 1 0 1 0x5}
      - {series: 'up{job="other"}', values: 0x9}
    alert_rule_test:
      - {eval_time: 1m, alertname: PglockorderDown}
      - eval_time: 6m
        alertname: PglockorderDown
        exp_alerts:
          - exp_labels: {severity: critical, job: pglockorder}
            exp_annotations: {summary: The proxy does not answer scrapes.}

  - name: UpstreamDown
    interval: 1m
    input_series:
      - {series: 'pglockorder_upstream_up', values: 1 0 1 0x5}
    alert_rule_test:
      - {eval_time: 1m, alertname: PglockorderUpstreamDown}
      - eval_time: 6m
        alertname: PglockorderUpstreamDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: PostgreSQL does not answer the proxy's own connection.}

  - name: RefusingConnections
    interval: 1m
    input_series:
      - {series: 'pglockorder_refused_connections_total{reason="limit"}', values: 0x5 3x20}
      - {series: 'pglockorder_refused_connections_total{reason="startup"}', values: 0+1x25}
    alert_rule_test:
      - {eval_time: 5m, alertname: PglockorderRefusingConnections}
      - {eval_time: 15m, alertname: PglockorderRefusingConnections}
      - eval_time: 7m
        alertname: PglockorderRefusingConnections
        exp_alerts:
          - exp_labels: {severity: critical, reason: limit}
            exp_annotations: {summary: "Clients are turned away: limit."}

  - name: RejectingStatements
    interval: 1m
    input_series:
      - {series: 'pglockorder_violations_total{action="reject",rule="row_order",table="seats"}', values: _x5 1x30 2x5}
      - {series: 'pglockorder_violations_total{action="log",rule="row_order",table="users"}', values: 0+1x40}
    alert_rule_test:
      - {eval_time: 4m, alertname: PglockorderRejectingStatements}
      - {eval_time: 20m, alertname: PglockorderRejectingStatements}
      - eval_time: 6m
        alertname: PglockorderRejectingStatements
        exp_alerts:
          - exp_labels: {severity: warning, rule: row_order, table: seats}
            exp_annotations: {summary: "Statements on seats fail with LK001 for row_order."}
      - eval_time: 38m
        alertname: PglockorderRejectingStatements
        exp_alerts:
          - exp_labels: {severity: warning, rule: row_order, table: seats}
            exp_annotations: {summary: "Statements on seats fail with LK001 for row_order."}

  - name: Deadlocks
    interval: 1m
    input_series:
      - {series: 'pglockorder_deadlocks_total{source="postgres"}', values: 0x10 4x20}
      - {series: 'pglockorder_deadlocks_total{source="proxy"}', values: 0x13 4x20}
    alert_rule_test:
      - {eval_time: 12m, alertname: PglockorderDeadlocks}
      - eval_time: 15m
        alertname: PglockorderDeadlocks
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: More than five deadlocks in ten minutes.}

  - name: RetryStorm
    interval: 1m
    input_series:
      - {series: 'pglockorder_deadlock_victim_retries_total', values: 0+1x9 20+10x5}
    alert_rule_test:
      - {eval_time: 8m, alertname: PglockorderRetryStorm}
      - eval_time: 12m
        alertname: PglockorderRetryStorm
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Deadlock victims keep coming back as victims.}

  - name: MigrationBlocked
    interval: 1m
    input_series:
      - {series: 'pglockorder_ddl_lock_timeouts_total', values: 0 1x18 2+1x20}
    alert_rule_test:
      - {eval_time: 3m, alertname: PglockorderMigrationBlocked}
      - {eval_time: 15m, alertname: PglockorderMigrationBlocked}
      - eval_time: 35m
        alertname: PglockorderMigrationBlocked
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: DDL keeps timing out. The log names its blockers.}

  - name: ReloadFailed
    interval: 1m
    input_series:
      - {series: 'pglockorder_config_reload_failures_total', values: 0x3 1x30}
    alert_rule_test:
      - {eval_time: 2m, alertname: PglockorderReloadFailed}
      - {eval_time: 25m, alertname: PglockorderReloadFailed}
      - eval_time: 5m
        alertname: PglockorderReloadFailed
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: A reload kept the old config. The same file would fail a restart.}

  - name: CatalogUnreadable
    interval: 1m
    input_series:
      - {series: 'pglockorder_catalog_load_failures_total', values: 0 1x8 2+30x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: PglockorderCatalogUnreadable}
      - eval_time: 25m
        alertname: PglockorderCatalogUnreadable
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: A catalog cannot be read; locks may go unchecked.}

  - name: AnalysisPanicked
    interval: 1m
    input_series:
      - {series: 'pglockorder_analysis_panics_total', values: 0x3 1x9}
    alert_rule_test:
      - {eval_time: 2m, alertname: PglockorderAnalysisPanicked}
      - eval_time: 5m
        alertname: PglockorderAnalysisPanicked
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: A bug turned analysis off for a connection.}

  - name: StateNotSaved
    interval: 1m
    input_series:
      - {series: 'pglockorder_state_save_failures_total', values: 0x3 1+1x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: PglockorderStateNotSaved}
      - eval_time: 12m
        alertname: PglockorderStateNotSaved
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The state file cannot be written, so a restart would lose the audit."}

  - name: CannotWatchLocks
    interval: 1m
    input_series:
      - {series: 'pglockorder_monitor_up', values: 1x3 0x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: PglockorderCannotWatchLocks}
      - eval_time: 12m
        alertname: PglockorderCannotWatchLocks
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The lock monitor cannot run, so guard leaves deadlocks to PostgreSQL."}

  - name: LongLockWaits
    interval: 1m
    input_series:
      - {series: 'pglockorder_lock_waits_total', values: 0x3 30+30x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: PglockorderLongLockWaits}
      - eval_time: 12m
        alertname: PglockorderLongLockWaits
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Many statements wait over a second for a lock. The admin page has the root blockers."}

  - name: MemoryBudgetSpent
    interval: 1m
    input_series:
      - {series: 'pglockorder_memory_budget_used_bytes', values: 10x3 95x20}
      - {series: 'pglockorder_memory_budget_bytes', values: 100x24}
    alert_rule_test:
      - {eval_time: 2m, alertname: PglockorderMemoryBudgetSpent}
      - eval_time: 12m
        alertname: PglockorderMemoryBudgetSpent
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The memory budget is nearly spent; past it, traffic is not analysed."}

  - name: WorkPanicked
    interval: 1m
    input_series:
      - {series: 'pglockorder_panics_total', values: 0x3 1x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: PglockorderWorkPanicked}
      - eval_time: 12m
        alertname: PglockorderWorkPanicked
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A bug stopped some background work. The log has its stack."}
