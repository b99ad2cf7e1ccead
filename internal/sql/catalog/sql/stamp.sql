-- The statistics count every change to the catalogs, some seconds late. Without them, the stamp differs each time.
SELECT to_json(CASE WHEN pg_is_in_recovery() OR NOT current_setting('track_counts')::bool THEN clock_timestamp()::text ELSE concat(
  (SELECT oid FROM pg_database WHERE datname = current_database()), ' ', pg_postmaster_start_time(), ' ',
  (SELECT sum(pg_stat_get_tuples_inserted(c) + pg_stat_get_tuples_updated(c) + pg_stat_get_tuples_deleted(c))
   FROM unnest('{pg_class, pg_namespace, pg_attribute, pg_index, pg_constraint, pg_trigger, pg_rewrite, pg_proc, pg_policy, pg_attrdef, pg_type, pg_enum}'::regclass[]) c)) END)
