-- Rows that are not fastpath are read at one instant. Fastpath locks are weak ones that nobody waits for, and predicate locks block nobody.
-- The key only narrows the rows down cheaply; the proxy compares whole tags.
WITH all_locks AS MATERIALIZED (
  SELECT * FROM pg_locks WHERE NOT fastpath
), locks AS MATERIALIZED (
  SELECT *, coalesce(relation, objid, transactionid::text::oid, 0) AS key FROM all_locks WHERE mode <> 'SIReadLock'
)
SELECT json_build_object(
  'Size', (SELECT count(*) FROM all_locks),
  'Now', (extract(epoch FROM clock_timestamp()) * 1e6)::int8,
  'PID', pg_backend_pid(),
  'DeadlockMillis', (extract(epoch FROM current_setting('deadlock_timeout')::interval) * 1e3)::int8,
  'SynchronousStandby', current_setting('synchronous_standby_names') <> '',
  'Locks', (
    SELECT json_strip_nulls(json_agg(found)) FROM (
      SELECT locktype AS type, database::int8, relation::int8, page::oid::int8, tuple, transactionid::text::int8 AS transaction,
        virtualxid AS virtual, classid::int8 AS class, objid::int8 AS object, objsubid::oid::int8 AS sub,
        pid, mode, granted, (extract(epoch FROM waitstart) * 1e6)::int8 AS start,
        -- A prepared transaction has no process. It is known by the lock that it holds on its own id.
        CASE WHEN pid IS NULL THEN (
          SELECT p.gid FROM locks own JOIN pg_prepared_xact() p ON p.transaction = own.transactionid
          WHERE own.pid IS NULL AND own.virtualtransaction = l.virtualtransaction LIMIT 1) END AS gid
      FROM locks l WHERE locktype = 'tuple' OR key IN (SELECT key FROM locks WHERE NOT granted)) found),
  -- This comes last, so that it counts all the work above.
  'Took', (extract(epoch FROM clock_timestamp() - now()) * 1e6)::int8)
