SELECT json_build_object('Exists', true) FROM pg_namespace n
WHERE n.nspname = wanted.schema AND NOT EXISTS (SELECT FROM pg_roles r WHERE r.rolname = wanted.name AND NOT has_schema_privilege(r.oid, n.oid, 'USAGE'))
