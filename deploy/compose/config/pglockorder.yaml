upstream: postgres://postgres@postgres:5432/postgres?sslmode=disable # the password is in PGPASSWORD
admin: 0.0.0.0:9433
admin_token_file: /run/secrets/admin_token
state: /var/lib/pglockorder/audit.json
mode: shadow
