# After editing: systemctl reload pglockorder
upstream: postgres://watcher:PASSWORD@127.0.0.1:5432/postgres
listen: 127.0.0.1:6433 # 0.0.0.0:6433 admits other hosts; then set tls too
# Without a token, only root could open the admin page.
admin_token_file: /etc/pglockorder/token
state: /var/lib/pglockorder/audit.json
mode: shadow
