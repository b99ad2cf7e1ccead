SELECT json_build_object('Volatile', true) FROM pg_proc p WHERE p.proname = wanted.name AND {{mayLock "p"}} LIMIT 1
