# Both stages use glibc: the SQL parser is C, and needs more stack than musl gives a thread.
FROM golang:1.26-bookworm AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG VERSION=unknown
# Loopback cannot be reached from outside a container. A variable would beat the config file, so the default itself changes.
RUN CGO_ENABLED=1 go build -trimpath -buildvcs=false \
    -ldflags "-s -w -X main.version=$VERSION -X pglockorder/config.defaultListen=:6433" -o /out/pglockorder ./cmd/pglockorder

FROM debian:bookworm-slim
RUN groupadd --gid 10001 pglockorder && \
    useradd --uid 10001 --gid 10001 --no-create-home --home-dir /var/lib/pglockorder --shell /usr/sbin/nologin pglockorder && \
    install -d -o 10001 -g 10001 /var/lib/pglockorder
# For sslrootcert=system in upstream.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/pglockorder /usr/local/bin/
USER 10001:10001
WORKDIR /var/lib/pglockorder
EXPOSE 6433 9433
ENTRYPOINT ["pglockorder"]
CMD ["serve"]
