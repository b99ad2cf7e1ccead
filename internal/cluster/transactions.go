package cluster

import (
	"context"
	"maps"
	"slices"

	"pglockorder/internal/event"
)

// maxJoined bounds the blockers for which ledgers are searched, in one answer.
const maxJoined = 200

// Transactions joins the open transactions to the server's waits. After an error it has only the former.
func (c *Cluster) Transactions(ctx context.Context) ([]*event.Transaction, error) {
	byPID := map[uint32]*event.Transaction{}
	for _, m := range c.Members() {
		if t := m.OpenTransaction(); t != nil {
			byPID[t.PID] = t
		}
	}
	s, err := c.lookNow(ctx)
	if err == nil {
		s.joinWaits(byPID)
	}
	return slices.Collect(maps.Values(byPID)), err
}

func (s *scene) joinWaits(byPID map[uint32]*event.Transaction) {
	list := func(pid uint32) {
		b := s.look.Backends[pid]
		if byPID[pid] == nil {
			byPID[pid] = &event.Transaction{Client: s.client(pid), TransactionAge: b.Age, Locks: []event.Lock{}, Running: s.queryOf(b)}
		}
		byPID[pid].State = b.State
	}
	joined := 0
	for pid, w := range s.look.Waits {
		list(pid)
		for i, holder := range w.Blockers() {
			if holder.PID != 0 {
				list(holder.PID)
			}
			joined++
			if joined <= maxJoined {
				byPID[pid].BlockedBy = append(byPID[pid].BlockedBy, s.blocker(holder, w))
			} else if b := s.look.Backends[holder.PID]; i == 0 {
				byPID[pid].BlockedBy = []event.Blocker{{Client: clientOf(b), GID: holder.GID, State: b.State, TransactionAge: b.Age}}
			}
		}
	}
}
