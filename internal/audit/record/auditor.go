// Package record watches transactions on the query path, and adds the order in which they take locks to the audit's state.
//
// A Recorder follows one transaction, and keeps a step for each statement, table and lock mode. When the transaction ends,
// the Auditor counts its list of steps (a sequence) in a batch. Later, off the query path, the batch is folded into the
// store.State: each sequence becomes edges, which say "held this lock, then asked for that one".
package record

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/limit/panics"
	"pglockorder/internal/sql/redact"
	"pglockorder/policy"
	"pglockorder/policy/lock"
)

// batchSteps is the number of steps at which a batch is folded (merged) into the state. If folding falls behind, the batch
// drops new sequences once it has twice as many steps, or a hundred times as many under `pglockorder check`.
const batchSteps = 8192

// An Auditor gathers what all connections see. A connection only counts its transactions in a batch. The batch is analysed
// later, off the query path.
type Auditor struct {
	statements [event.None + 1]atomic.Uint64
	container  panics.Container
	onDrop     func()
	pairs      pairTable
	gates      gateTable
	batchRoom  int // the number of steps at which a batch takes no new sequences

	mu      sync.Mutex // guards the fields up to the next mutex
	batch   batch
	folding bool
	sources map[string]*traffic
	victims map[event.Fingerprint]time.Duration

	stateMu sync.Mutex // taken before mu
	state   *store.State
	folded  [event.None + 1]uint64
	edition uint64
}

type batch struct {
	*store.State
	sequences map[uint64]*sequence
	variants  map[uint64]int // by a sequence's hash: how many copies of it, with different advisory keys, are counted separately
	steps     int
}

func newBatch() batch {
	return batch{State: store.NewState(), sequences: map[uint64]*sequence{}, variants: map[uint64]int{}}
}

// variant returns the hash under which to count a sequence, given its own hash and the hash of its advisory lock keys. Up to
// store.MaxVariants sets of keys are counted separately. Further ones, and new ones in a full batch, share the plain hash.
func (b *batch) variant(hash, keys uint64, room int) uint64 {
	switch exact := hash ^ keys; {
	case keys == 0 || b.sequences[exact] != nil:
		return exact
	case b.variants[hash] < store.MaxVariants && b.steps < room:
		b.variants[hash]++
		return exact
	}
	return hash
}

type traffic struct{ transactions, rejectable atomic.Int64 }

// New returns an auditor that adds to an existing state. It calls onDrop whenever a limit makes it drop something.
func New(state *store.State, container panics.Container, onDrop func()) *Auditor {
	state.Narrow()
	return &Auditor{
		pairs:     make(pairTable, 1<<16),
		gates:     make(gateTable, 1<<16),
		batchRoom: 2 * batchSteps,
		state:     state,
		container: container,
		onDrop:    onDrop,
		batch:     newBatch(),
		sources:   map[string]*traffic{},
		victims:   map[event.Fingerprint]time.Duration{},
	}
}

// Widen raises the auditor's size limits, so that a whole test suite fits. It must be called before any other method.
func (a *Auditor) Widen() {
	a.state.Widen()
	a.pairs = make(pairTable, 1<<20)
	a.batchRoom = 100 * batchSteps
}

// A Feed is a connection's link to the auditor.
type Feed struct {
	auditor               *Auditor
	database, application string
	traffic               *traffic
	hash, databaseHash    uint64
}

// Source returns the Feed through which a client's connection reports its transactions.
func (a *Auditor) Source(c event.Client) Feed {
	a.mu.Lock()
	defer a.mu.Unlock()
	name := c.Application
	if a.sources[name] == nil && len(a.sources) >= store.MaxApplications {
		name = store.OtherApplications
	}
	if a.sources[name] == nil {
		a.sources[name] = &traffic{}
	}
	return Feed{a, c.Database, name, a.sources[name], uint64(store.Hash(c.Database, name)), uint64(store.Hash(c.Database))}
}

// Statement counts a statement.
func (a *Auditor) Statement(analysis event.Analysis) { a.statements[analysis].Add(1) }

// Statements is the number of statements counted since the start.
func (a *Auditor) Statements(analysis event.Analysis) uint64 { return a.statements[analysis].Load() }

// Gap counts a statement whose locks are not all known, with the reason.
func (a *Auditor) Gap(fingerprint uint64, shape, reason string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if known := a.batch.Gaps[event.Fingerprint(fingerprint)]; known != nil {
		known.Count++
		return
	}
	a.batch.AddGap(event.Fingerprint(fingerprint), store.Gap{Statement: store.Shorten(shape), Reason: reason, Count: 1})
}

// An EndedTransaction is what the audit needs to know about a transaction that has committed or rolled back.
type EndedTransaction struct {
	Recorder   *Recorder
	Held       policy.Held
	View       redact.View
	Rejectable bool // enforce would have rejected one of its statements
	Autocommit bool // it was one statement, without BEGIN
	Ended      time.Duration
}

// Finish counts a transaction and the order in which it took its locks.
func (s *Feed) Finish(txn EndedTransaction) {
	s.traffic.transactions.Add(1)
	if txn.Rejectable {
		s.traffic.rejectable.Add(1)
	}
	rec := txn.Recorder
	if len(rec.values) > 1 {
		s.auditor.pairs.cross(rec, s.databaseHash)
	}
	hash, edges := rec.finish(txn.Held, s.hash)
	if !edges && !txn.Rejectable {
		return
	}
	a := s.auditor
	keys := rec.advisoryKeys()
	var fallen []store.FallenGate
	if rec.mayHaveGate() {
		fallen = a.gates.check(txn.Held.Transaction, s.databaseHash)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.batch.AddFallen(fallen...)
	hash = a.batch.variant(hash, keys, a.batchRoom)
	q := a.batch.sequences[hash]
	if rec.overflown {
		a.batch.Drop(store.OnSteps)
		a.onDrop()
	}
	if q == nil {
		if a.batch.steps >= a.batchRoom {
			a.batch.Drop(store.OnBatch)
			a.onDrop()
			return
		}
		q = s.newSequence(rec, txn.Held, txn.View, txn.Ended)
		q.autocommit = txn.Autocommit
		a.batch.sequences[hash] = q
		a.batch.steps += len(q.steps)
		if a.batch.steps >= batchSteps && !a.folding {
			a.folding = true
			go a.With(func(*store.State, uint64) {})
		}
	}
	q.count++
	if txn.Rejectable {
		q.rejectable++
	}
	q.last = txn.Ended
	for i := range min(len(q.steps), len(rec.steps)) {
		q.steps[i].row = q.steps[i].row.With(rec.steps[i].row)
		q.steps[i].condition = q.steps[i].condition.With(rec.steps[i].condition)
	}
}

// newSequence copies a recorder's steps and their SQL. The caller holds the auditor's mutex, which other connections wait
// for, so the literals are removed from that SQL later, when the batch is folded.
func (s *Feed) newSequence(rec *Recorder, held policy.Held, view redact.View, now time.Duration) *sequence {
	q := &sequence{database: s.database, application: s.application, steps: slices.Clone(rec.steps), dialect: view.Dialect, first: now}
	q.migration, q.fixture = rec.migrates()
	q.sql = map[lock.Ref][]byte{}
	for i := range q.steps {
		step := &q.steps[i]
		for _, ref := range [...]lock.Ref{step.statement, step.rose, step.fell, step.crossed[0], step.crossed[1]} {
			if at, kept := held.Transaction.Find(ref); kept && q.sql[ref] == nil {
				q.sql[ref] = slices.Clone(held.Transaction.Statement(at).Text)
			}
		}
		if at := step.inSession - 1; at >= 0 && at < held.Session.Statements() && held.Session.Statement(at).Fingerprint == step.fingerprint {
			step.shape = view.Statement(held.Session.Statement(at), now).Redacted
		}
	}
	return q
}

// With folds the current batch into the state, and calls use with the state locked. The edition is a counter that rises
// whenever the state changes, so a caller can tell whether there is anything new.
func (a *Auditor) With(use func(state *store.State, edition uint64)) {
	a.stateMu.Lock()
	defer a.stateMu.Unlock()
	a.container.Contain(panics.Audit, a.fold)
	use(a.state, a.edition)
}

func (a *Auditor) takeBatch() batch {
	a.mu.Lock()
	defer a.mu.Unlock()
	taken := a.batch
	a.batch = newBatch()
	a.folding = false
	for name, t := range a.sources {
		if n := t.transactions.Swap(0); n > 0 {
			taken.AddTraffic(name, store.Traffic{Transactions: n, Rejectable: t.rejectable.Swap(0), LastRejectable: wallTime(event.Now())})
		}
	}
	return taken
}

// fold adds the batch to the state. A panic loses that batch.
func (a *Auditor) fold() {
	taken := a.takeBatch()
	for analysis, count := range []*int64{&taken.Coverage.Full, &taken.Coverage.Partial, &taken.Coverage.None} {
		total := a.statements[analysis].Load()
		*count = int64(total - a.folded[analysis])
		a.folded[analysis] = total
	}
	if taken.Coverage.Total() > 0 || len(taken.Applications)+len(taken.Observations)+len(taken.sequences)+len(taken.Incidents) > 0 {
		a.edition++
	}
	dropped := a.state.Dropped + taken.Dropped
	a.state.Merge(taken.State)
	for _, q := range taken.sequences {
		q.addTo(a.state)
	}
	if a.state.Dropped > dropped {
		a.onDrop()
	}
}

// Forget drops the edges and findings that were last seen before the given time.
func (a *Auditor) Forget(before time.Time) {
	a.With(func(state *store.State, _ uint64) {
		if state.Forget(before) {
			a.edition++
		}
	})
}

// NoteOrder records the config's `order` in the state, so that `pglockorder suggest` can keep the entries that traffic gives
// no evidence for.
func (a *Auditor) NoteOrder(order []store.Listing) {
	a.With(func(state *store.State, _ uint64) {
		if len(order)+len(state.Order) > 0 {
			state.Order = order
			a.edition++
		}
	})
}
