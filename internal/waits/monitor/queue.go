package monitor

import "pglockorder/policy/lock"

// A QueuedQuery is a read or a write that waits for its table.
type QueuedQuery struct {
	*Wait
	// Queue has the sessions that wait ahead of it for a lock that conflicts. It runs once they and its Holders are gone.
	Queue []uint32
}

// QueuedTraffic lists the reads and writes that wait for a table.
func (l *Poll) QueuedTraffic() (traffic []QueuedQuery) {
	blocking := map[Tag][]*Wait{}
	for _, w := range l.Waits {
		if w.BlocksTraffic() {
			blocking[w.Tag] = append(blocking[w.Tag], w)
		}
	}
	for _, w := range l.Waits {
		if w.Type != OnRelation || w.Mode > lock.RowExclusive || w.Start == 0 {
			continue
		}
		query := QueuedQuery{Wait: w}
		for _, ahead := range blocking[w.Tag] {
			if ahead.Mode.Conflicts(w.Mode) && ahead.Start < w.Start {
				query.Queue = append(query.Queue, ahead.PID)
			}
		}
		traffic = append(traffic, query)
	}
	return traffic
}
