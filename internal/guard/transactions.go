package guard

import (
	"context"
	"maps"
	"slices"

	"pglockorder/internal/event"
)

// maxJoined bounds the blockers for which ledgers are searched, in one answer.
const maxJoined = 200

// Transactions lists this replica's open transactions and every session that waits or blocks, each with its blockers. If the
// poll fails, it returns the error with only the open transactions.
func (c *Cluster) Transactions(ctx context.Context) ([]*event.OpenTransaction, error) {
	byPID := map[uint32]*event.OpenTransaction{}
	for _, m := range c.Members() {
		if t := m.OpenTransaction(); t != nil {
			byPID[t.PID] = t
		}
	}
	s, err := c.pollNow(ctx)
	if err == nil {
		s.joinWaits(byPID)
	}
	return slices.Collect(maps.Values(byPID)), err
}

func (s *scene) joinWaits(byPID map[uint32]*event.OpenTransaction) {
	list := func(pid uint32) {
		b := s.poll.Backends[pid]
		if byPID[pid] == nil {
			byPID[pid] = &event.OpenTransaction{Client: s.client(pid), TransactionAge: b.Age, Locks: []event.ShownLock{}, Running: s.queryOf(b)}
		}
		byPID[pid].State = b.State
	}
	joined := 0
	for pid, w := range s.poll.Waits {
		list(pid)
		for i, holder := range w.Blockers() {
			if holder.PID != 0 {
				list(holder.PID)
			}
			joined++
			if joined <= maxJoined {
				byPID[pid].BlockedBy = append(byPID[pid].BlockedBy, s.blocker(holder, w))
			} else if b := s.poll.Backends[holder.PID]; i == 0 {
				byPID[pid].BlockedBy = []event.Blocker{{Client: clientOf(b), GID: holder.GID, State: b.State, TransactionAge: b.Age}}
			}
		}
	}
}
