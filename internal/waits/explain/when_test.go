package explain

import (
	"testing"
	"time"

	"pglockorder/internal/event"
	"pglockorder/policy/lock"
)

// An update locks one row. Its times are in milliseconds on the victim's clock; 0 means never.
type update struct {
	text              string
	transaction       int
	row               uint64
	sent, done, ended time.Duration
}

// snapshotAt returns what the ledgers of a party held at a moment, which the victim's replica knows only within a span.
func snapshotAt(now, from, to time.Duration, updates ...update) *Snapshot {
	age := func(at time.Duration) time.Duration {
		if at == 0 || at >= now {
			return 0
		}
		return (now - at) * time.Millisecond
	}
	d := &Snapshot{copied: Span{From: from * time.Millisecond, To: to * time.Millisecond}}
	for _, u := range updates {
		if u.sent >= now {
			break
		}
		claim := &SnapshotClaim{
			LockKind: event.LockKind{Name: "seats", Mode: lock.ForNoKeyUpdate, Origin: lock.Update},
			Place:    Place{ID: 1, Root: 1, KeyID: 1},
			Single:   true,
		}
		d.Locks = append(d.Locks, SnapshotLock{SnapshotClaim: claim, Digest: u.row, Statement: len(d.Statements)})
		d.Statements = append(d.Statements, SnapshotStatement{
			ShownStatement: event.ShownStatement{Text: u.text},
			Transaction:    u.transaction,
			Sent:           age(u.sent),
			Done:           age(u.done),
			Ended:          age(u.ended),
		})
	}
	return d
}

type noOrder struct{}

func (noOrder) ComesFirst(_, _ event.LockKind, _, _ bool) bool { return false }
func (noOrder) IsBefore(_, _ event.LockKind) bool              { return false }
func (noOrder) FixFor([]event.Step) (event.Remedy, bool)       { return event.Remedy{}, false }
func (noOrder) Sorted(c event.LockKind) event.LockKind         { return c }

func TestExplanationIsTheSameWheneverAReplicaAnswers(t *testing.T) {
	const broken = 100
	victim := []update{
		{text: "victim took", transaction: 1, row: 1, sent: 94, done: 95},
		{text: "victim waited", transaction: 1, row: 2, sent: 96},
	}
	survivor := []update{
		{text: "survivor took", transaction: 1, row: 2, sent: 90, done: 91, ended: 103},
		{text: "survivor waited", transaction: 1, row: 1, sent: 95, done: 102, ended: 103},
		{text: "took again", transaction: 2, row: 2, sent: 110, done: 111},
		{text: "waits again", transaction: 2, row: 1, sent: 112},
	}
	for answered := time.Duration(broken + 1); answered < broken+80; answered++ {
		cycle := &ObservedCycle{
			Edges: []WaitEdge{{kind: rowWait}, {kind: rowWait}},
			Witnesses: []Witness{
				{Snapshot: snapshotAt(broken, broken, broken, victim...)},
				{Snapshot: snapshotAt(answered, answered-1, answered+1, survivor...)},
			},
		}
		found, _ := cycle.Explain(noOrder{}, time.Now())
		for i, who := range []string{"victim", "survivor"} {
			p := found.Cycle[i]
			if p.Holds.Text != who+" took" || p.Wants.Text != who+" waited" || !p.Certain {
				t.Errorf("answered at %d ms: the %s holds by %q and wants by %q, certain: %t", answered, who, p.Holds.Text, p.Wants.Text, p.Certain)
			}
		}
	}
}
