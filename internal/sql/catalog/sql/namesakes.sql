SELECT json_build_object('Namesakes', json_agg(summary)) FROM (
  SELECT json_build_object('OID', r.oid::int8, 'Root', {{root "r"}}, 'Schema', n.nspname, 'Name', r.relname, 'Kind', r.relkind)
  FROM pg_class r JOIN pg_namespace n ON n.oid = r.relnamespace
  WHERE r.relname = wanted.name AND {{usable "r"}}
  ORDER BY r.relnamespace LIMIT {{maxNamesakes}}
) found (summary)
HAVING count(*) > 0
