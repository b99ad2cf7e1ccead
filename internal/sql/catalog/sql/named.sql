SELECT json_build_object('SeemsPlain', {{plain "r"}}, 'Named', json_build_object(
    'OID', r.oid::int8, 'Root', {{root "r"}}, 'Schema', n.nspname, 'Name', r.relname, 'Kind', r.relkind, 'Index', r.oid <> c.oid))
FROM pg_namespace n
JOIN pg_class c ON c.relname = wanted.name AND c.relnamespace = n.oid
JOIN pg_class r ON r.oid = coalesce((SELECT indrelid FROM pg_index WHERE indexrelid = c.oid), c.oid)
WHERE n.nspname = wanted.schema AND {{usable "r"}}
