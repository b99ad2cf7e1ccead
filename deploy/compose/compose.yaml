# PostgreSQL with pglockorder in front, published on this machine's loopback only.
#   export POSTGRES_PASSWORD=... ADMIN_TOKEN=$(openssl rand -hex 32)
#   docker compose up --build
# After editing config/pglockorder.yaml: docker compose exec pglockorder sh -c 'kill -HUP 1'
name: pglockorder
services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password}
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1]
      interval: 2s
      retries: 30
    volumes:
      - data:/var/lib/postgresql

  pglockorder:
    build: ../..
    command: [serve, --config, /etc/pglockorder/pglockorder.yaml]
    environment:
      PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password}
    secrets: [admin_token]
    volumes:
      # The folder, not the file, so that an editor's new copy is seen.
      - ./config:/etc/pglockorder:ro
      - state:/var/lib/pglockorder
    ports:
      - 127.0.0.1:6433:6433
      - 127.0.0.1:9433:9433
    depends_on:
      postgres:
        condition: service_healthy
    cap_drop: [ALL]
    restart: unless-stopped
    stop_grace_period: 30s # more than limits.shutdown_timeout

secrets:
  admin_token:
    environment: ADMIN_TOKEN

volumes:
  data:
  state:
