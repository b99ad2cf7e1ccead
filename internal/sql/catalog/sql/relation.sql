-- Every step follows an index, and none locks a user's table, so it costs the same in any schema and never waits behind DDL.
WITH RECURSIVE tree (oid) AS (
  SELECT wanted.oid
  UNION ALL
  SELECT i.inhrelid FROM tree, LATERAL (
    SELECT inhrelid FROM pg_inherits WHERE inhparent = tree.oid AND (SELECT relkind FROM pg_class WHERE oid = tree.oid) = 'p' OFFSET 0) i
), own_keys AS (
  SELECT f.* FROM pg_constraint f WHERE f.conrelid = wanted.oid AND {{inForce "f"}}
), referrers AS (
  -- pg_constraint has no index on the parent, but pg_depend has.
  SELECT f.* FROM (
    SELECT DISTINCT d.objid FROM tree, LATERAL (
      SELECT objid FROM pg_depend
      WHERE refclassid = 'pg_class'::regclass AND refobjid = tree.oid AND classid = 'pg_constraint'::regclass AND deptype = 'n' OFFSET 0) d
  ) dependent, LATERAL (SELECT * FROM pg_constraint WHERE oid = dependent.objid OFFSET 0) f
  WHERE {{inForce "f"}} AND NOT (SELECT relispartition OR relpersistence = 't' FROM pg_class WHERE oid = f.conrelid)
)
SELECT json_build_object('Relation', json_build_object(
  'OID', r.oid::int8, 'Root', {{root "r"}}, 'Schema', n.nspname, 'Name', r.relname, 'Kind', r.relkind,
  'RowSecurity', r.relrowsecurity,
  'InheritsFrom', (SELECT json_agg(inhparent::int8 ORDER BY inhseqno) FROM pg_inherits WHERE inhrelid = r.oid),
  'DefaultPartition', (SELECT partdefid::int8 FROM pg_partitioned_table WHERE partrelid = r.oid),
  'Inherited', r.relkind = 'r' AND r.relhassubclass,
  'Rules', EXISTS (SELECT FROM pg_rewrite WHERE ev_class = r.oid AND ev_type <> '1'),
  -- This is here only to differ once a view has been replaced.
  'Revision', (SELECT xmin::text FROM pg_rewrite WHERE ev_class = r.oid AND ev_type = '1'),
  'ForeignKeys', (SELECT json_agg({{foreignKey "f"}} ORDER BY f.oid) FROM own_keys f),
  'Referrers', (SELECT json_agg({{foreignKey "f"}} ORDER BY f.conrelid, f.oid) FROM referrers f),
  'Owners', ARRAY(SELECT DISTINCT {{parent "f"}} FROM own_keys f ORDER BY 1),
  'SharedBy', ARRAY(
    SELECT conrelid::int8 FROM referrers
    UNION
    SELECT owner FROM referrers, LATERAL (
      SELECT {{parent "f"}} FROM pg_constraint f WHERE f.conrelid = referrers.conrelid AND {{inForce "f"}} OFFSET 0) owners (owner)
    ORDER BY 1),
  'Triggers', (
    SELECT json_agg(json_build_object(
      'Name', tgname, 'Events', tgtype, 'Function', {{routine "tgfoid"}}, 'OnSomePartitions', tgrelid <> r.oid,
      'OID', oid::int8, 'Revision', CASE WHEN tgqual IS NOT NULL THEN revision END,
      'Arguments', (string_to_array(encode(tgargs, 'escape'), '\000'))[:tgnargs],
      'Columns', {{columns "tgrelid" "tgattr::int2[]"}}, 'Always', tgenabled = 'A', 'Deferrable', tgdeferrable, 'Deferred', tginitdeferred,
      'Transitions', array_remove(ARRAY[tgoldtable, tgnewtable], NULL)) ORDER BY tgname)
    FROM (
      SELECT DISTINCT ON (t.tgname, t.tgtype, t.tgfoid) t.* FROM tree, LATERAL (
        SELECT *, xmin::text revision FROM pg_trigger WHERE tgrelid = tree.oid AND NOT tgisinternal AND tgenabled IN ('O', 'A') OFFSET 0) t
      ORDER BY t.tgname, t.tgtype, t.tgfoid, t.tgrelid <> r.oid) triggers),
  'Policies', (
    SELECT json_agg(json_build_object('Name', polname, 'Command', polcmd,
      'Reads', ARRAY(SELECT DISTINCT refobjid::int8 FROM {{dependencies "pg_policy" "o.oid" "pg_class"}} AND refobjid <> r.oid ORDER BY 1),
      'Functions', ARRAY(SELECT {{routine "refobjid"}} FROM {{dependencies "pg_policy" "o.oid" "pg_proc"}} ORDER BY refobjid)) ORDER BY polname)
    FROM pg_policy o WHERE polrelid = r.oid AND r.relrowsecurity),
  'Checks', (
    SELECT json_agg({{routine "f.oid"}} ORDER BY o.conname, f.oid)
    FROM pg_constraint o, LATERAL (SELECT DISTINCT refobjid FROM {{dependencies "pg_constraint" "o.oid" "pg_proc"}} OFFSET 0) f (oid)
    WHERE o.conrelid = r.oid AND o.contype = 'c'),
  {{template "parts" true}}))
FROM pg_class r JOIN pg_namespace n ON n.oid = r.relnamespace
WHERE r.oid = wanted.oid AND {{usable "r"}}
