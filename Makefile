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

.PHONY: build demo test test-quick test-clients test-tools test-image lint fuzz bench dist

build:
	go build -ldflags '-X main.version=$(VERSION)' -o bin/pglockorder ./cmd/pglockorder

demo: build
	@$(POSTGRES) && bin/pglockorder demo $(ARGS)

# Many tests wait for a lock or a timeout, so more run at once than there are cores.
RACE = GORACE=atexit_sleep_ms=0 TEST_PROGRAM=$(CURDIR)/bin/pglockorder go test -race -count=1 -parallel 6 -timeout 30m
DRIVER ?= auto
OTHER_DRIVERS = $(filter-out $(DRIVER),auto epoll portable)

test: build
	$(POSTGRES) && PGLOCKORDER_DRIVER=$(DRIVER) $(RACE) ./... && \
	for driver in $(OTHER_DRIVERS); do \
		PGLOCKORDER_DRIVER=$$driver $(RACE) -run 'ProtocolDifferential|MidMessage|CancelOf|Programs' ./proxy ./test || exit; \
	done
	go test -count=1 -run Allocat ./internal/connection/session

test-quick:
	go test -short ./...

test-clients:
	$(POSTGRES) && test/clients/run

test-tools:
	scripts/need pgbouncer haproxy sysbench chromium promtool:prometheus
	$(POSTGRES) && PATH=$$PATH:/usr/sbin go test -tags tools -race -count=1 -timeout 30m ./test/tools/...

test-image:
	$(POSTGRES) && go test -tags image -count=1 -timeout 30m ./test/image

lint:
	scripts/lint

fuzz:
	$(POSTGRES) && scripts/fuzz $(or $(FUZZTIME),30s)

bench:
	scripts/need pgbouncer pgbadger
	$(POSTGRES) && PATH=$$PATH:/usr/sbin go test -run '^$$' -bench '$(or $(BENCH),.)' -benchtime 1x -timeout 1h ./test/bench ./internal/connection/session ./internal/audit/predict ./test/audit ./test/logs

dist:
	scripts/dist $(VERSION)
