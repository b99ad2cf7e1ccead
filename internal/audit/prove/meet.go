package prove

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"pglockorder/internal/audit/tape"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/fix"
	"pglockorder/internal/sql/rewrite"
	"pglockorder/policy/lock"
)

const (
	// maxStops bounds the places at which one party is stopped, and maxPacers the rows that an extra session tries holding.
	maxStops  = 4
	maxPacers = 3
)

// A schedule is the parties of a trial, and the order in which they go.
type schedule struct {
	parties []party
	phases  []phase
}

// schedulesOf lists the interleavings that could close a cycle. In each, all parties but one are stopped once they hold their
// lock, and the last one runs until it waits.
func schedulesOf(cycle []party) (found []schedule) {
	for first := range cycle {
		for _, stop := range cycle[first].stops() {
			phases := []phase{{first, stop}}
			for n := 1; n < len(cycle); n++ {
				next := phase{(first + n) % len(cycle), toTheEnd}
				if stops := cycle[next.party].stops(); n < len(cycle)-1 && len(stops) > 0 {
					next.upTo = stops[0]
				}
				phases = append(phases, next)
			}
			found = append(found, schedule{cycle, phases})
		}
	}
	return found
}

// stops returns the numbers of lines after which the party may hold its one lock and not yet the other.
func (p party) stops() (stops []int) {
	choices := occurrences(p.lines, p.role)
	for end := range 2 {
		for _, at := range choices {
			stop := []int{at[0] + 1, at[1]}[end]
			isBetween := at[0] < stop && (stop <= at[1] || at[1] < at[0]) || end == 0 && p.defers()
			if isBetween && !slices.Contains(stops, stop) && len(stops) < maxStops-1+end {
				stops = append(stops, stop)
			}
		}
	}
	if p.isSingle {
		return nil
	}
	return stops
}

func (p party) defers() bool {
	return slices.ContainsFunc(p.lines, func(s tape.Sent) bool { return strings.HasPrefix(s.SQL, "SET CONSTRAINTS ALL") })
}

// pacedSchedules lists interleavings for parties that take both their locks in one statement. An extra session holds a lock that
// the first party needs. That party waits for it, the others queue behind, and the extra session lets go.
func (st *stage) pacedSchedules(ctx context.Context, cycle []party) (found []schedule, err error) {
	if slices.ContainsFunc(cycle, func(p party) bool { return p.role.HeldBy != p.role.WantedBy }) {
		return nil, nil
	}
	for first := range cycle {
		r, err := st.reachOf(ctx, cycle, first)
		if err != nil {
			return nil, err
		}
		for _, sql := range r.pacers() {
			pacer := party{settings: cycle[first].settings, lines: tape.Split("BEGIN; " + sql + "; ROLLBACK"), isPacer: true}
			phases := []phase{{len(cycle), len(pacer.lines) - 1}}
			for n := range cycle {
				phases = append(phases, phase{(first + n) % len(cycle), toTheEnd})
			}
			found = append(found, schedule{append(slices.Clip(cycle), pacer), phases})
		}
	}
	return found, nil
}

// pacers returns statements that each take a lock which the party's held statement needs.
func (r reach) pacers() (statements []string) {
	held := r.role.Held
	line := slices.IndexFunc(r.lines, func(s tape.Sent) bool { return s.Fingerprint == r.role.HeldBy })
	if line < 0 {
		return nil
	}
	if held.Origin == lock.Insert || held.Origin == lock.Upsert {
		// The rows may be new, so the pacer inserts one: the second, so that the parties cannot race for it when it lets go.
		if sql, ok := rewrite.WithRow(r.lines[line].SQL, 1); ok {
			statements = append(statements, sql)
		}
	}
	for _, locked := range r.held[line][:min(len(r.held[line]), maxPacers)] {
		statements = append(statements, fmt.Sprintf("SELECT 1 FROM %s WHERE %s FOR UPDATE", fix.Relation(held), conditionFor(held, locked)))
	}
	if held.Mode.OnTable() && held.Origin != lock.Insert || r.facesTableLock {
		statements = append(statements, "LOCK TABLE ONLY "+fix.Relation(held))
	}
	return statements
}

func conditionFor(table event.LockKind, r row) string {
	columns := table.Keys.Primary
	if len(columns) == 0 {
		columns = []string{place}
	}
	var terms []string
	for _, column := range columns {
		terms = append(terms, fix.Identifier(column)+" = "+rewrite.Quote(r[column]))
	}
	return strings.Join(terms, " AND ")
}

// A meeting is a schedule that has deadlocked on a cycle's locks.
type meeting struct {
	schedule
	outcome
}

// meet tries the schedules of some parties until one deadlocks on the cycle's locks. It returns nil if none does.
func (c *crossing) meet(ctx context.Context, st *stage, cycle []party) (*meeting, error) {
	met, err := c.tryEach(ctx, st, schedulesOf(cycle))
	if met != nil || err != nil {
		return met, err
	}
	paced, err := st.pacedSchedules(ctx, cycle)
	if err != nil {
		return nil, err
	}
	return c.tryEach(ctx, st, paced)
}

func (c *crossing) tryEach(ctx context.Context, st *stage, schedules []schedule) (*meeting, error) {
	for _, s := range schedules {
		result, err := st.play(ctx, s.parties, s.phases)
		if err != nil {
			return nil, err
		}
		if result.deadlock != nil && c.isOnItsLocks(s.parties, result) {
			return &meeting{s, result}, nil
		}
		waiter := s.parties[result.queuedAt.party]
		isHeld := func(l tape.Sent) bool { return l.Fingerprint == waiter.role.HeldBy }
		if result.deadlock == nil && len(s.parties) == len(c.sides) && result.queuedOn != "" && result.queuedAt.upTo <= slices.IndexFunc(waiter.lines, isHeld) {
			c.queuedOn = result.queuedOn
		}
	}
	return nil, nil
}

// isOnItsLocks reports whether every party has waited in a statement that locks the table which the cycle has it want.
func (c *crossing) isOnItsLocks(parties []party, result outcome) bool {
	for i, p := range parties {
		waited := result.waitedIn[i]
		isAtCommit := strings.HasPrefix(waited.SQL, "SET CONSTRAINTS ALL") || strings.EqualFold(waited.SQL, "COMMIT")
		if !p.isPacer && !isAtCommit && waited.Fingerprint != p.role.WantedBy && !c.locks[tableLock{waited.Fingerprint, p.role.Wanted.Table()}] {
			return false
		}
	}
	return true
}
