SELECT json_build_object('Exists', true) FROM pg_proc p WHERE p.proname = wanted.name AND {{mayLock "p"}} LIMIT 1
