// Package aftermath adds the deadlocks of server logs to a state. It groups them by their waiting statements, and explains each
// group once: from the state's transactions if some fit, and else from the log's own lines.
package aftermath

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/serverlog"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/lexer"
)

const (
	// maxGroups bounds the kinds of deadlock, and maxRemembered the deadlocks that are remembered so as not to count one twice.
	maxGroups     = 2000
	maxRemembered = 200_000
	// retryWindow is the longest time between two losses of one process for the second to count as a retry.
	retryWindow = 30 * time.Second
	// usualCut is a little below the default of track_activity_query_size.
	usualCut = 1000
)

// A Digest gathers the deadlocks of several logs.
type Digest struct {
	state  *store.State
	since  time.Time
	counts store.LogCounts
	groups map[event.Fingerprint]*group
	seen   map[event.Fingerprint]bool
	// ofProxy has the deadlocks that a proxy has recorded, and that no log has shown yet.
	ofProxy []*store.Incident
	victims map[event.Fingerprint]time.Time
}

// A group is the deadlocks with the same waiting statements. It has no literals.
type group struct {
	parties   []party
	tally     store.Tally
	databases []string
	byHour    map[time.Time]int64
	latest    []*store.Incident
}

type party struct {
	predict.WaitingParty
	earlier []string
}

// New starts a digest for a state. It leaves out deadlocks before since.
func New(state *store.State, since time.Time) *Digest {
	isPileUp := func(i *store.Incident) bool { return !i.IsDeadlock() }
	return &Digest{
		state:   state,
		since:   since,
		groups:  map[event.Fingerprint]*group{},
		seen:    map[event.Fingerprint]bool{},
		ofProxy: slices.DeleteFunc(state.NewestIncidents(), isPileUp),
		victims: map[event.Fingerprint]time.Time{},
	}
}

// AddCounts adds what a log has besides its deadlocks.
func (d *Digest) AddCounts(c serverlog.Counts) {
	d.counts.LockWaits += c.LockWaits
	d.counts.LockTimeouts += c.LockTimeouts
	d.counts.Skipped += c.Skipped
	d.counts.Incomplete += c.Incomplete
}

// Add counts a deadlock, unless another log or a proxy has already shown it.
func (d *Digest) Add(logged *serverlog.LoggedDeadlock) {
	identity := store.Hash(logged.Cycle, logged.At.Truncate(time.Second).String())
	if d.seen[identity] || !logged.At.IsZero() && logged.At.Before(d.since) {
		return
	}
	if len(d.seen) == maxRemembered {
		clear(d.seen)
	}
	d.seen[identity] = true
	d.counts.Deadlocks++
	if at := slices.IndexFunc(d.ofProxy, func(i *store.Incident) bool { return isSame(i, logged) }); at >= 0 {
		d.ofProxy = slices.Delete(d.ofProxy, at, at+1)
		d.counts.SeenByProxy++
		return
	}
	parties := partiesOf(logged)
	d.noteVictim(logged, parties[0].Statement)
	if g := d.groupOf(parties, logged); g != nil {
		g.count(logged, event.ID(identity.String()[:12]))
	}
}

// isSame reports whether a proxy's incident is a logged deadlock. The log's time zone may be unknown, so the times need only
// agree within the quarter of an hour.
func isSame(i *store.Incident, logged *serverlog.LoggedDeadlock) bool {
	const quarter, slack = 15 * time.Minute, 5 * time.Second
	apart := i.Start.Sub(logged.At).Abs()
	isThen := logged.At.IsZero() || apart < 15*time.Hour && (apart+slack)%quarter < 2*slack
	return isThen && i.Source == event.Postgres && len(i.PIDs) > 1 && i.PIDs[0] == logged.Parties[0].PID && i.PIDs[1] == logged.Parties[1].PID
}

func (d *Digest) noteVictim(logged *serverlog.LoggedDeadlock, statement string) {
	victim := store.Hash(statement) + event.Fingerprint(logged.Parties[0].PID)
	if last, hasLost := d.victims[victim]; hasLost && !logged.At.IsZero() && logged.At.Sub(last).Abs() < retryWindow {
		d.counts.Retried++
	}
	if len(d.victims) == maxRemembered {
		clear(d.victims)
	}
	d.victims[victim] = logged.At
}

// partiesOf returns the parties that hold a lock of the cycle. One that is only ahead in the queue for a row is left out.
func partiesOf(logged *serverlog.LoggedDeadlock) (parties []party) {
	all := logged.Parties
	isOnlyAhead := func(i int) bool { return all[(i+len(all)-1)%len(all)].IsQueued }
	holders := 0
	for i := range all {
		if !isOnlyAhead(i) {
			holders++
		}
	}
	for i, p := range all {
		if isOnlyAhead(i) && holders > 1 {
			continue
		}
		waiting := predict.WaitingParty{Statement: redacted(p.Statement), IsCut: len(p.Statement) >= usualCut}
		// The context names the victim's row, which is also the one that a party behind it waits for.
		if i == 0 || p.IsQueued && i == len(all)-1 {
			waiting.Table = logged.Relation
		}
		parties = append(parties, party{waiting, p.Earlier})
	}
	return parties
}

func redacted(sql string) string {
	return store.Shorten(lexer.Redacted(lexer.Unambiguous([]byte(sql)), lexer.Dialect{}))
}

func (d *Digest) groupOf(parties []party, logged *serverlog.LoggedDeadlock) *group {
	var signature []string
	for _, p := range parties {
		signature = append(signature, p.Statement, p.Table, redacted(holdersHint(p)))
	}
	key := store.Hash(signature...)
	if d.groups[key] == nil && len(d.groups) == maxGroups {
		d.state.Drop(store.OnFindings)
		return nil
	}
	if d.groups[key] == nil {
		for i := range parties {
			parties[i].earlier = lockingStatements(parties[i].earlier)
		}
		d.groups[key] = &group{parties: parties, byHour: map[time.Time]int64{}}
	}
	g := d.groups[key]
	if logged.Database != "" {
		g.databases = store.Union(g.databases, []string{logged.Database}, 8)
	}
	return g
}

// holdersHint returns a party's first statement that writes or locks, which tells apart transactions that wait alike.
func holdersHint(p party) string {
	if at := slices.IndexFunc(p.earlier, mayLock); at >= 0 {
		return p.earlier[at]
	}
	return ""
}

func (g *group) count(logged *serverlog.LoggedDeadlock, id event.ID) {
	const keptOfGroup = 5
	g.tally.AddTally(store.Tally{Count: 1, First: logged.At, Last: logged.At, Applications: []string{logged.Application}})
	if !logged.At.IsZero() {
		g.byHour[logged.At.Truncate(time.Hour)]++
	}
	incident := &store.Incident{ID: id, Start: logged.At, End: logged.At, Database: logged.Database, Source: event.ServerLog}
	for _, p := range logged.Parties {
		incident.PIDs = append(incident.PIDs, p.PID)
	}
	g.latest = append(g.latest[max(0, len(g.latest)-keptOfGroup+1):], incident)
}

// Finish explains each group, and adds it to the state.
func (d *Digest) Finish() {
	d.state.Logged = &d.counts
	matcher := predict.NewMatcher(d.state)
	keys := slices.SortedFunc(maps.Keys(d.groups), func(a, b event.Fingerprint) int {
		return cmp.Or(cmp.Compare(d.groups[b].tally.Count, d.groups[a].tally.Count), cmp.Compare(a, b))
	})
	for _, key := range keys {
		g := d.groups[key]
		var waiting []predict.WaitingParty
		for _, p := range g.parties {
			waiting = append(waiting, p.WaitingParty)
		}
		o, isMatched := matcher.Match(waiting)
		id := store.DeadlockID(o.Tables)
		if !isMatched || !g.agreesWith(o) {
			o, id = g.fromLog()
		}
		slices.Sort(o.Tables)
		o.Summary = "a deadlock happened on " + cmp.Or(strings.Join(o.Tables, ", "), "locks that the log does not name")
		o.Tally = g.tally
		o.Databases = g.databases
		o.ByHour = g.byHour
		d.state.AddObservation(id, &o)
		for _, incident := range g.latest {
			incident.Parties = o.Interleaving
			incident.Fix = o.Fix
			d.state.AddIncident(incident)
		}
	}
}
