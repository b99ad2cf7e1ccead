# Suggested by pglockorder (transactions seen: 10): the order that the least traffic breaks.
# First change the statements marked CHANGE (pairs: 3): enforce would reject them.
# Run it in shadow until `pglockorder report` shows nothing to reject, then add `mode: enforce`.
order:
  # CHANGE: locks billing.invoices in falling key order (seen 1)
  #   first: UPDATE billing.invoices SET n = $1 WHERE id = $2
  #   then:  DELETE FROM billing.invoices WHERE id = $1
  - billing.invoices
  - cart_items
  # CHANGE: locks pg_advisory in falling key order (seen 1)
  #   first: SELECT pg_advisory_xact_lock($1)
  #   then:  SELECT pg_advisory_xact_lock($1)
  - pg_advisory
  # CHANGE: locks seats after users (seen 1)
  #   first: UPDATE users SET n = $1 WHERE id = $2
  #   then:  UPDATE seats SET n = $1 WHERE id = $2
  - seats
  - users
