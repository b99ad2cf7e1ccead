{{/* What relation.sql and plain.sql both read of the relation r. The dot says whether columns may have users' types. */}}
{{define "parts" -}}
  'Columns', (
    SELECT json_agg(json_build_object(
      'Name', a.attname, 'Type', a.atttypid::int8,
      'StartsNull', NOT a.atthasdef AND a.attidentity = '' AND a.atttypid < 10000,
      'Generated', a.attgenerated <> '',
      {{if .}}'UserType', CASE WHEN a.atttypid >= 10000 THEN {{type "a.atttypid"}} END,{{end}}
      'Linguistic', a.attcollation <> 0 AND (SELECT NOT {{bytewise "c"}} FROM pg_collation c WHERE c.oid = a.attcollation),
      'Fuzzy', a.attcollation >= 16384 AND (SELECT NOT collisdeterministic FROM pg_collation WHERE oid = a.attcollation)) ORDER BY a.attnum)
    FROM pg_attribute a WHERE a.attrelid = r.oid AND a.attnum > 0 AND NOT a.attisdropped AND r.relkind <> 'S'),
  'Keys', (
    SELECT json_agg(json_build_object(
      'Name', (SELECT relname FROM pg_class WHERE oid = i.indexrelid), 'Primary', i.indisprimary,
      'Loose', NOT i.indimmediate OR i.indpred IS NOT NULL,
      'Columns', {{columns "i.indrelid" "(i.indkey::int2[])[:i.indnkeyatts - 1]"}})
      ORDER BY NOT i.indisprimary, i.indpred IS NOT NULL, i.indexrelid)
    FROM pg_index i WHERE i.indrelid = r.oid AND i.indisunique AND i.indisvalid AND i.indexprs IS NULL),
  'Exclusions', (SELECT json_agg(conname ORDER BY conname) FROM pg_constraint WHERE conrelid = r.oid AND contype = 'x'),
  'Defaults', (
    SELECT json_agg(json_build_object('Function', {{routine "f.oid"}},
      'Column', (SELECT attname FROM pg_attribute WHERE attrelid = r.oid AND attnum = o.adnum)) ORDER BY o.adnum, f.oid)
    FROM pg_attrdef o, LATERAL (SELECT refobjid FROM {{dependencies "pg_attrdef" "o.oid" "pg_proc"}} OFFSET 0) f (oid)
    WHERE o.adrelid = r.oid)
{{- end}}
