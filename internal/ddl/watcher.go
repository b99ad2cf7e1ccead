package ddl

import (
	"context"
	"sync/atomic"
	"time"

	"pglockorder/internal/event"
	"pglockorder/internal/monitor"
)

const (
	// Looks at the server start soon, for short timeouts, and then slow down to a few per timeout.
	firstLook    = 10 * time.Millisecond
	slowestLook  = 500 * time.Millisecond
	looksPerWait = 4
	lookTimeout  = 2 * time.Second
)

// A Server answers questions about one client's backend, over the proxy's own connections.
type Server interface {
	Blockers(context.Context) ([]monitor.Backend, error)
	Describe([]monitor.Backend) []event.Blocker
	QueuesTraffic(context.Context) (bool, error)
	BlocksTraffic(context.Context) (bool, error)
	TableSize(ctx context.Context, table uint32) (int64, error)
	Cancel(context.Context)
}

// A watcher asks who blocks a session while its DDL runs. Once the timeout has fired, the server no longer knows.
type watcher struct {
	done     chan struct{}
	interval atomic.Int64
	// patience, if not 0, is how long a statement that may lift its own lock_timeout can wait before it is cancelled.
	patience  atomic.Int64
	cancelled atomic.Bool
	latest    atomic.Pointer[[]monitor.Backend]
}

func watch(server Server) *watcher {
	w := &watcher{done: make(chan struct{})}
	w.interval.Store(int64(slowestLook))
	go w.run(server)
	return w
}

func (w *watcher) stop() { close(w.done) }

// expect notes a statement that will wait for so long.
func (w *watcher) expect(lockWait time.Duration, enforce bool) {
	if lockWait > 0 {
		w.interval.Store(min(w.interval.Load(), int64(max(firstLook, lockWait/looksPerWait))))
	}
	if enforce {
		w.patience.Store(int64(lockWait))
	}
}

// take returns the blockers last seen, and forgets them.
func (w *watcher) take() []monitor.Backend {
	if backends := w.latest.Swap(nil); backends != nil {
		return *backends
	}
	return nil
}

func (w *watcher) run(server Server) {
	free := time.Now() // when the session was last seen not to queue traffic
	for pause := firstLook; ; pause = min(2*pause, time.Duration(w.interval.Load())) {
		select {
		case <-w.done:
			return
		case <-time.After(pause):
		}
		ctx, cancel := context.WithTimeout(context.Background(), lookTimeout)
		patience := time.Duration(w.patience.Load())
		if !w.look(ctx, server, patience > 0) {
			free = time.Now()
		} else if time.Since(free) > patience {
			w.cancelled.Store(true)
			server.Cancel(ctx)
			free = time.Now()
		}
		cancel()
	}
}

// look samples the blockers and, if asked to, reports whether traffic queues behind the session. It does without answers that fail.
func (w *watcher) look(ctx context.Context, server Server, askQueue bool) (queues bool) {
	backends, _ := server.Blockers(ctx)
	if len(backends) == 0 {
		return false
	}
	w.latest.Store(&backends)
	if askQueue {
		queues, _ = server.QueuesTraffic(ctx)
	}
	return queues
}
