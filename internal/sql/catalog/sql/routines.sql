SELECT json_build_object('Routines', json_agg(json_build_object(
    'OID', p.oid::int8, 'Schema', n.nspname, 'Name', p.proname, 'Language', (SELECT lanname FROM pg_language WHERE oid = p.prolang),
    'Source', CASE WHEN octet_length(p.prosrc) <= {{maxSource}} THEN p.prosrc END,
    'Revision', CASE WHEN p.prosqlbody IS NOT NULL THEN p.xmin::text END,
    'Optional', p.pronargdefaults, 'Variadic', p.provariadic <> 0, 'Strict', p.proisstrict, 'ReturnsSet', p.proretset,
    'SearchPath', (SELECT substr(setting, 13) FROM unnest(p.proconfig) setting WHERE setting LIKE 'search\_path=%'),
    'SetsTimeout', EXISTS (SELECT FROM unnest(p.proconfig) setting WHERE setting LIKE 'lock\_timeout=%'),
    -- A procedure's call has a place for its OUT parameters too.
    'Parameters', (
      SELECT json_agg(json_build_object('Name', a.name, 'Type', a.type::int8) ORDER BY a.place)
      FROM unnest(coalesce(p.proallargtypes, p.proargtypes::oid[]), p.proargnames, p.proargmodes) WITH ORDINALITY a (type, name, mode, place)
      WHERE coalesce(a.mode, 'i') IN ('i', 'b', 'v') OR p.prokind = 'p')) ORDER BY p.oid))
FROM pg_namespace n JOIN pg_proc p ON p.proname = wanted.name AND p.pronamespace = n.oid
WHERE n.nspname = wanted.schema AND {{mayLock "p"}}
HAVING count(*) > 0
