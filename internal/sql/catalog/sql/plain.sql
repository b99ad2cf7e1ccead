-- It finds nothing unless relation.sql would have no more to say.
SELECT json_build_object('Relation', json_build_object(
  'OID', r.oid::int8, 'Root', r.oid::int8, 'Schema', n.nspname, 'Name', r.relname, 'Kind', r.relkind,
  'Owners', '[]'::json, 'SharedBy', '[]'::json,
  {{template "parts" false}}))
FROM pg_class r JOIN pg_namespace n ON n.oid = r.relnamespace
WHERE r.oid = wanted.oid AND {{usable "r"}} AND {{plain "r"}}
  AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = r.oid AND atttypid >= 10000 OFFSET 0)
