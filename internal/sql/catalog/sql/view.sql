SELECT json_build_object('ViewQuery', pg_get_viewdef(wanted.oid))
