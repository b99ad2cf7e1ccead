package proxy

import (
	"context"
	"slices"
	"sync"
	"time"

	"pglockorder/internal/deadlock"
	"pglockorder/internal/event"
	"pglockorder/internal/monitor"
	"pglockorder/policy/lock"
)

const (
	// askOthersFor bounds the wait for replicas and pg_stat_activity. With the work around it, an error is held under 100 ms.
	askOthersFor = 80 * time.Millisecond
	// keptDeadlocks is how many the admin pages show.
	keptDeadlocks = 100
)

func (s *Server) recordDeadlock(d *event.Deadlock) {
	s.reporter.Deadlock(d)
	if s.auditor.Deadlock(d) {
		s.reporter.VictimRetries.Inc()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.deadlocks = append(slices.Delete(s.deadlocks, 0, max(0, len(s.deadlocks)-keptDeadlocks+1)), d)
}

func (s *Server) dossier(pid uint32) *deadlock.Dossier {
	if p := s.shared.Parties.Find(pid); p != nil {
		return p.Dossier()
	}
	return nil
}

// witnesses gathers what is known of each party: here, else at a replica, else in pg_stat_activity.
func (s *Server) witnesses(edges []deadlock.Edge) []deadlock.Witness {
	witnesses := make([]deadlock.Witness, len(edges))
	var strangers []uint32
	// The victim comes last, since the others are free to move on.
	for i, e := range slices.Backward(edges) {
		witnesses[i] = (deadlock.Witness{Dossier: s.dossier(e.PID), Client: event.Client{PID: e.PID}})
		if witnesses[i].Dossier == nil {
			strangers = append(strangers, e.PID)
		}
	}
	if len(strangers) == 0 {
		return witnesses
	}
	ctx, cancel := context.WithTimeout(s.ctx, askOthersFor)
	defer cancel()
	e := s.epoch.Load()
	var backends []monitor.Backend
	var asking sync.WaitGroup
	asking.Go(func() { backends, _ = s.monitor.Describe(ctx, strangers) }) // without it they stay nameless
	dossiers := s.peers.Ask(ctx, e.Config, strangers)
	if len(dossiers) < len(strangers) {
		asking.Wait()
	}
	for i := range witnesses {
		w := &witnesses[i]
		if w.Dossier == nil {
			w.Dossier = dossiers[w.Client.PID]
		}
		if w.Dossier != nil {
			continue
		}
		if at := slices.IndexFunc(backends, func(b monitor.Backend) bool { return b.PID == w.Client.PID }); at >= 0 {
			w.Client = clientOf(backends[at])
			w.Query = queryOf(backends[at], e)
		}
	}
	return witnesses
}

func clientOf(b monitor.Backend) event.Client {
	return event.Client{PID: b.PID, Database: b.Database, Role: b.Role, Application: b.Application}
}

func queryOf(b monitor.Backend, e *epoch) event.Statement {
	return event.View{Values: e.Values}.Statement(&lock.Statement{Text: []byte(b.Query)}, 0)
}

// blockers describes the sessions that one waits for, with the statements that took their locks.
func (s *Server) blockers(pid uint32, backends []monitor.Backend) []event.Blocker {
	waiter := s.dossier(pid)
	blockers := make([]event.Blocker, len(backends))
	for i, b := range backends {
		blockers[i] = event.Blocker{Client: clientOf(b), State: b.State, TransactionAge: b.Age}
		if b.Autovacuum {
			blockers[i].Application = "autovacuum"
		}
		if holder := s.dossier(b.PID); holder != nil {
			blockers[i].Holds = deadlock.Holds(waiter, holder)
			if b.State == "" {
				// The server hides these from a role without pg_read_all_stats.
				blockers[i].State, blockers[i].TransactionAge = holder.Activity()
			}
		}
	}
	return blockers
}
