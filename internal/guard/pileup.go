package guard

import (
	"maps"
	"slices"
	"time"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/waits/monitor"
)

// A pileUp is an incident that is still going on.
type pileUp struct {
	store.Incident
	waiters map[uint32]bool // by PID
}

// followPileUps brings the pile-ups up to date with a poll. One goes on for as long as its root stays, or as some of its waiters
// wait on behind another root.
func (c *Cluster) followPileUps(poll *monitor.Poll) {
	isLong := func(w *monitor.Wait) bool { return poll.Waited(w) >= longWait && c.Member(w.PID) != nil }
	if len(c.pileUps) == 0 && !slices.ContainsFunc(slices.Collect(maps.Values(poll.Waits)), isLong) {
		return
	}
	s, now := c.newScene(poll), time.Now().UTC()
	var continuing []*pileUp
	all := poll.Roots()
	for _, root := range all[:min(len(all), maxRoots)] {
		at := slices.IndexFunc(c.pileUps, func(p *pileUp) bool { return p.continuesIn(root, now) })
		var p *pileUp
		switch {
		case at >= 0:
			p = c.pileUps[at]
			c.pileUps = slices.Delete(c.pileUps, at, at+1)
		case slices.ContainsFunc(root.Behind, isLong):
			p = &pileUp{Incident: store.Incident{ID: event.NewID(), Start: now}}
		default:
			continue
		}
		p.update(s, root, now)
		c.NoteIncident(new(p.Incident))
		continuing = append(continuing, p)
	}
	c.pileUps = continuing
}

func (p *pileUp) continuesIn(root monitor.RootHolder, now time.Time) bool {
	if now.Sub(p.End) > pileUpGap {
		return false
	}
	isOld := func(w *monitor.Wait) bool { return p.waiters[w.PID] }
	return slices.ContainsFunc(root.Behind, isOld) || root.PID == p.Roots[len(p.Roots)-1].PID
}

// pileUpGap is the time without a poll after which a pile-up is taken to have ended: polls stop once nothing waits.
const pileUpGap = 2 * time.Second

func (p *pileUp) update(s *scene, root monitor.RootHolder, now time.Time) {
	p.End = now
	p.Peak = max(p.Peak, len(root.Behind))
	p.waiters = map[uint32]bool{}
	for _, w := range root.Behind {
		began := now.Add(-s.poll.Waited(w))
		p.waiters[w.PID] = true
		if len(p.Roots) == 0 && began.Before(p.Start) {
			p.Start = began
		}
	}
	p.Roots = slices.Clone(p.Roots) // the state has the earlier list
	if n := len(p.Roots); n == 0 || p.Roots[n-1].PID != root.PID {
		blocker := s.root(root)
		described := store.IncidentRoot{PID: blocker.PID, Title: blocker.Title(), State: blocker.State, From: now}
		if n == 0 {
			described.From = p.Start
		}
		if blocker.Holds != nil {
			described.Holds = store.MoveOf(*blocker.Holds)
		}
		p.Database = blocker.Database
		p.Roots = append(p.Roots[:min(n, store.MaxRoots-1)], described)
	}
	latest := &p.Roots[len(p.Roots)-1]
	if listed := min(len(root.Behind), store.MaxWaiters); listed > len(latest.Waiters) {
		latest.Waiters = nil
		for _, w := range root.Behind[:listed] {
			waiter := s.waiter(w)
			latest.Waiters = append(latest.Waiters, store.WaitingMove{Title: waiter.Title(), Move: store.MoveOf(waiter.Wants)})
		}
	}
}
