SELECT json_build_object('ViewQuery', pg_get_function_sqlbody(wanted.oid))
