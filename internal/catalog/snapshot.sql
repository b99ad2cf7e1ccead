-- Reads only system catalogs, so that it never waits behind DDL.
WITH bytewise AS (
  SELECT c.oid FROM pg_collation c, pg_database d
  WHERE d.datname = current_database() AND CASE
    WHEN c.collprovider = 'd' THEN CASE coalesce(to_jsonb(d) ->> 'datlocprovider', 'c')
      WHEN 'b' THEN true
      WHEN 'c' THEN d.datcollate::text ~* '^(c|posix|c\.utf-?8)$'
      ELSE false END
    ELSE c.collprovider = 'b' OR c.collprovider = 'c' AND c.collcollate::text ~* '^(c|posix|c\.utf-?8)$' END
), relations AS (
  SELECT c.*, n.nspname, n.nspname IN ('pg_catalog', 'information_schema') AS system
  FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
  WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f', 'S') AND c.relpersistence <> 't'
), columns AS (
  SELECT a.attrelid, json_agg(json_build_object(
    'Name', a.attname, 'Type', a.atttypid::int8,
    'Linguistic', a.attcollation <> 0 AND a.attcollation NOT IN (SELECT oid FROM bytewise),
    'Fuzzy', a.attcollation IN (SELECT oid FROM pg_collation WHERE NOT collisdeterministic)) ORDER BY a.attnum) AS list
  FROM pg_attribute a
  WHERE a.attnum > 0 AND NOT a.attisdropped AND a.attrelid IN (SELECT oid FROM relations WHERE NOT system AND relkind <> 'S')
  GROUP BY a.attrelid
), keys AS (
  SELECT i.indrelid, json_agg(json_build_object(
    'Name', (SELECT relname FROM pg_class WHERE oid = i.indexrelid), 'Primary', i.indisprimary,
    'Loose', NOT i.indimmediate OR i.indpred IS NOT NULL,
    'Columns', ARRAY(SELECT a.attname FROM unnest(i.indkey::int2[]) WITH ORDINALITY k (num, place)
      JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = k.num WHERE k.place <= i.indnkeyatts ORDER BY k.place))
    ORDER BY NOT i.indisprimary, i.indpred IS NOT NULL, i.indexrelid) AS list
  FROM pg_index i WHERE i.indisunique AND i.indisvalid AND i.indexprs IS NULL AND i.indrelid >= 16384
  GROUP BY i.indrelid
), foreign_keys AS (
  SELECT f.conrelid, json_agg(json_build_object(
    'Name', f.conname, 'Parent', f.confrelid::int8, 'OnDelete', f.confdeltype, 'OnUpdate', f.confupdtype,
    'Deferrable', f.condeferrable, 'Deferred', f.condeferred,
    'Disabled', f.oid NOT IN (SELECT tgconstraint FROM pg_trigger WHERE tgenabled IN ('O', 'A') AND tgtype & 4 <> 0)
      AND f.oid NOT IN (SELECT conparentid FROM pg_constraint) OR to_jsonb(f) ->> 'conenforced' IS NOT DISTINCT FROM 'false',
    'Columns', ARRAY(SELECT a.attname FROM unnest(f.conkey) WITH ORDINALITY k (num, place)
      JOIN pg_attribute a ON a.attrelid = f.conrelid AND a.attnum = k.num ORDER BY k.place),
    'ParentColumns', ARRAY(SELECT a.attname FROM unnest(f.confkey) WITH ORDINALITY k (num, place)
      JOIN pg_attribute a ON a.attrelid = f.confrelid AND a.attnum = k.num ORDER BY k.place)) ORDER BY f.oid) AS list
  FROM pg_constraint f WHERE f.contype = 'f' AND f.conparentid = 0
  GROUP BY f.conrelid
), triggers AS (
  SELECT tgrelid, json_agg(json_build_object('Name', tgname, 'Events', tgtype) ORDER BY tgname) AS list
  FROM pg_trigger WHERE NOT tgisinternal AND tgenabled <> 'D'
  GROUP BY tgrelid
)
SELECT json_build_object(
  'Relations', (SELECT json_agg(json_build_object(
      'OID', r.oid::int8, 'Schema', r.nspname, 'Name', r.relname, 'Kind', r.relkind, 'System', r.system,
      'Root', (CASE WHEN r.relispartition THEN coalesce(pg_partition_root(r.oid)::oid, r.oid) ELSE r.oid END)::int8,
      'RowSecurity', r.relrowsecurity,
      'Inherited', r.relkind = 'r' AND r.relhassubclass,
      'Rules', r.oid IN (SELECT ev_class FROM pg_rewrite WHERE ev_type <> '1'),
      'Definition', CASE WHEN r.relkind = 'v' AND NOT r.system THEN
        (SELECT xmin::text FROM pg_rewrite WHERE ev_class = r.oid AND ev_type = '1') END,
      'Columns', c.list, 'Keys', k.list, 'ForeignKeys', f.list, 'Triggers', t.list) ORDER BY r.oid)
    FROM relations r LEFT JOIN columns c ON c.attrelid = r.oid LEFT JOIN keys k ON k.indrelid = r.oid
    LEFT JOIN foreign_keys f ON f.conrelid = r.oid LEFT JOIN triggers t ON t.tgrelid = r.oid),
  'Indexes', (SELECT json_agg(json_build_object('Name', c.relname, 'Table', i.indrelid::int8) ORDER BY c.oid)
    FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid WHERE i.indrelid >= 16384 AND c.relpersistence <> 't'
    AND c.relnamespace <> 'pg_toast'::regnamespace),
  'Types', (SELECT json_agg(json_build_object(
      'OID', t.oid::int8, 'Array', t.typarray::int8, 'Name', t.typname, 'Base', t.typbasetype::int8,
      'Labels', ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder)) ORDER BY t.oid)
    FROM pg_type t WHERE t.typtype IN ('d', 'e')),
  'Functions', ARRAY(SELECT DISTINCT p.proname FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang
    WHERE p.provolatile = 'v' AND l.lanname NOT IN ('c', 'internal')
    AND p.pronamespace NOT IN ('pg_catalog'::regnamespace, 'information_schema'::regnamespace) ORDER BY 1),
  'Defaults', (SELECT json_agg(json_build_object('Role', role, 'Setting', setting) ORDER BY precedence, role, setting) FROM (
      SELECT 0 AS precedence, '' AS role, name || '=' ||
        CASE WHEN source IN ('user', 'database user', 'client') THEN boot_val ELSE reset_val END AS setting
      FROM pg_settings WHERE name IN
        ('search_path', 'lock_timeout', 'statement_timeout', 'default_transaction_isolation', 'session_replication_role')
      UNION ALL
      SELECT 1 + (s.setdatabase <> 0)::int + 2 * (s.setrole <> 0)::int,
        CASE WHEN s.setrole = 0 THEN '' ELSE pg_get_userbyid(s.setrole)::text END, setting
      FROM pg_db_role_setting s, unnest(s.setconfig) setting
      WHERE s.setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
      AND lower(split_part(setting, '=', 1)) IN
        ('search_path', 'lock_timeout', 'statement_timeout', 'default_transaction_isolation', 'session_replication_role', 'role')) d))
