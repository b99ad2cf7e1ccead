-- Each list stops one past the limit, which shows that the database is not small.
SELECT json_build_object(
  'Relations', ARRAY(
    SELECT json_build_object('schema', (SELECT nspname FROM pg_namespace WHERE oid = r.relnamespace), 'name', r.relname)
    FROM pg_class r WHERE r.oid >= 16384 AND r.relkind IN ('r', 'p', 'v', 'm') AND r.relpersistence <> 't' LIMIT {{smallDatabase}} + 1),
  'Functions', ARRAY(
    SELECT json_build_object('schema', (SELECT nspname FROM pg_namespace WHERE oid = p.pronamespace), 'name', p.proname)
    FROM pg_proc p WHERE p.oid >= 16384 AND {{mayLock "p"}} LIMIT {{smallDatabase}} + 1),
  'Types', ARRAY(
    SELECT json_build_object('name', typname) FROM (SELECT typname, typtype FROM pg_type WHERE oid >= 16384 LIMIT 10 * {{smallDatabase}}) t
    WHERE typtype IN ('d', 'e') LIMIT {{smallDatabase}} + 1),
  'ManyTypes', EXISTS (SELECT FROM pg_type WHERE oid >= 16384 OFFSET 10 * {{smallDatabase}}))
