# Each target finds or installs what it needs. PG=14 picks a PostgreSQL version; PG_BIN names a folder of its programs.

ifeq ($(shell uname),Darwin)
# pg_query_go v5 defines strchrnul, which the SDK has had since macOS 15.4.
ifeq ($(shell printf '15.4\n%s\n' "$$(xcrun --show-sdk-version)" | sort -V | head -1),15.4)
export CGO_CFLAGS += -O2 -DHAVE_STRCHRNUL -mmacosx-version-min=15.4
export MACOSX_DEPLOYMENT_TARGET = 15.4
endif
endif

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
POSTGRES = PG_BIN=$$(scripts/postgres $(PG)) && export PG_BIN

.PHONY: build demo test test-clients test-tools lint fuzz bench dist

build:
	go build -ldflags '-X main.version=$(VERSION)' -o bin/pglockorder ./cmd/pglockorder

demo: build
	@$(POSTGRES) && bin/pglockorder demo $(ARGS)

test:
	$(POSTGRES) && go test -race -count=1 -timeout 30m ./... && \
	PGLOCKORDER_DRIVER=portable go test -race -count=1 -timeout 30m ./proxy ./test ./test/operations && \
	PGLOCKORDER_DRIVER=epoll go test -race -count=1 -run 'Differential|MidMessage|Programs' ./proxy ./test && \
	go test -count=1 -run Allocat ./proxy

test-clients:
	$(POSTGRES) && test/clients/run

test-tools:
	scripts/need pgbouncer haproxy sysbench chromium promtool:prometheus
	$(POSTGRES) && PATH=$$PATH:/usr/sbin go test -tags tools -race -count=1 -timeout 30m ./test/tools/...

lint:
	scripts/lint

fuzz:
	$(POSTGRES) && scripts/fuzz $(or $(FUZZTIME),30s)

bench:
	scripts/need pgbouncer
	$(POSTGRES) && PATH=$$PATH:/usr/sbin go test -run '^$$' -bench '$(or $(BENCH),.)' -benchtime 1x -timeout 1h ./test/bench ./proxy ./test/audit

dist:
	scripts/dist $(VERSION)
