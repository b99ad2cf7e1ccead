SELECT json_build_object('Exists', true) FROM pg_namespace WHERE nspname = wanted.name
