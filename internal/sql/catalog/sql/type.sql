SELECT json_build_object('Types', json_agg({{type "named.oid"}})) FROM (
  SELECT oid FROM pg_type WHERE typname = wanted.name AND typtype IN ('d', 'e') ORDER BY typnamespace LIMIT {{maxNamesakes}}
) named
HAVING count(*) > 0
