SELECT json_build_object('ViewQuery', pg_get_triggerdef(wanted.oid))
