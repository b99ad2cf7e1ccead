package main

import (
	"context"
	"runtime/debug"
	"runtime/metrics"
	"time"
)

// limitGarbage makes the collector run sooner than by default. Go lets the heap double between collections, but most of this
// heap is long-lived (connections, plans and the audit), so that would nearly double the memory for nothing. Instead garbage
// gets as much room as was allocated in the last quarter of a second, within bounds.
//
// Go's own memory limit does not serve: it is one fixed size, and the live heap ranges from a few megabytes to hundreds.
// docs/performance.md has the figures.
func limitGarbage(ctx context.Context) {
	const (
		leastRoom    = 1 << 20
		mostRoom     = 10 << 20
		leastPercent = 8
		usualPercent = 100
	)
	heap := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/heap/allocs:bytes"}}
	tick := time.NewTicker(time.Second / 4)
	defer tick.Stop()
	var allocatedBefore uint64
	for present := uint64(usualPercent); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
		metrics.Read(heap)
		live, allocated := heap[0].Value.Uint64(), heap[1].Value.Uint64()
		room := min(max(allocated-allocatedBefore, leastRoom), mostRoom)
		allocatedBefore = allocated
		if percent := min(max(100*room/(live+1), leastPercent), usualPercent); percent != present {
			debug.SetGCPercent(int(percent))
			present = percent
		}
	}
}
