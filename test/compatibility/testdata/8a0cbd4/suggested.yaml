# Suggested by pglockorder (transactions seen: 18): parents first, unless nearly all traffic goes the other way.
# First change the statements marked CHANGE (pairs: 6), or accept them in a baseline: enforce would reject them.
# Run it in shadow until `pglockorder report` shows nothing to reject, then add `mode: enforce`.
order:
  - gates
  - table: parts
    key: [id desc]  # nearly all transactions lock in this direction
  # CHANGE: locks pg_advisory in falling key order (seen 1)
  #   first: SELECT pg_advisory_xact_lock($1)
  #   then:  SELECT pg_advisory_xact_lock($1)
  - pg_advisory
  # CHANGE: upgrades a lock in users from FOR KEY SHARE (seen 1)
  #   first: INSERT INTO orders VALUES ($1, $2, $3)
  #   then:  SELECT FROM users WHERE id = $1 FOR UPDATE
  # CHANGE: locks users after orders (seen 1)
  #   first: UPDATE orders SET n = $1 WHERE id = $2
  #   then:  DELETE FROM users WHERE email = $1
  # CHANGE: locks users after seats (seen 1)
  #   first: UPDATE seats SET n = $1 WHERE id = $2 /*action='refund',controller='seats'*/
  #   then:  UPDATE users SET n = $1 WHERE id = $2 /* refund.rb:3 */
  - users
  - table: orders
    guarded_by: users
  # CHANGE: locks seats in falling key order (seen 1)
  #   first: UPDATE seats SET n=$1 WHERE id=$2
  #   then:  UPDATE seats SET n=$1 WHERE id=$2
  - table: seats
    key: [id]
  # CHANGE: locks bins after claims (seen 1)
  #   first: UPDATE south.claims SET n = $1 WHERE id = $2
  #   then:  UPDATE south.bins SET n = $1 WHERE id = $2
  - bins
  - claims
  - counters
  - posts
