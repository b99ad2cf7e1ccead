package ddl

import (
	"testing"

	"pglockorder/internal/event"
)

func TestAWorkerIsOutlastedOnce(t *testing.T) {
	worker := func(pid uint32) event.Blocker { return event.Blocker{Client: event.Client{PID: pid}, Yields: true} }
	var r retries
	for i, attempt := range []struct {
		blockers []event.Blocker
		evict    bool
	}{
		{nil, false},
		{[]event.Blocker{worker(1), {}}, false},
		{[]event.Blocker{worker(1)}, true},
		{[]event.Blocker{worker(1)}, false}, // it is against wraparound
		{[]event.Blocker{worker(2)}, true},
	} {
		r.planEviction(attempt.blockers)
		if r.evict != attempt.evict {
			t.Errorf("after attempt %d, evict is %t", i+1, r.evict)
		}
	}
}
