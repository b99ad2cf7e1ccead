package main

import (
	"context"
	"runtime/debug"
	"runtime/metrics"
	"time"
)

// limitGarbage makes the collector run sooner as the heap grows. Most of a large heap is plans and the audit,
// which stay, and by default as much again could lie unused beside them.
func limitGarbage(ctx context.Context) {
	const room, leastPercent, usualPercent = 10 << 20, 8, 100
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	tick := time.NewTicker(time.Second / 4)
	defer tick.Stop()
	for present := uint64(usualPercent); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
		metrics.Read(live)
		if percent := min(max(100*room/(live[0].Value.Uint64()+1), leastPercent), usualPercent); percent != present {
			debug.SetGCPercent(int(percent))
			present = percent
		}
	}
}
