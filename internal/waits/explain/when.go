package explain

import (
	"math"
	"time"
)

// A Span is an interval of event.Now's clock within which something happened.
//
// The snapshots of a cycle are copied at different moments. One from another replica was copied at an unknown moment between
// our request and its reply. So times from two snapshots can be compared only as intervals.
type Span struct{ From, To time.Duration }

// before reports whether the span surely comes first.
func (s Span) before(other Span) bool { return s.To < other.From }

// when converts an age in the snapshot to an interval on the clock.
func (d *Snapshot) when(age time.Duration) Span {
	if age == 0 { // not yet
		return Span{From: d.copied.From, To: math.MaxInt64}
	}
	return Span{From: d.copied.From - age, To: d.copied.To - age}
}

// sent is the age of the oldest statement that is still running, or 0.
func (d *Snapshot) sent() (age time.Duration) {
	for _, s := range d.Statements {
		if s.Done == 0 && s.Ended == 0 {
			age = max(age, s.Sent)
		}
	}
	return age
}

// cycleSpan is called on the victim's snapshot. It says when the deadlock existed: after the victim's statement was sent,
// and before the snapshot was copied.
func (d *Snapshot) cycleSpan() *Span {
	stood := &Span{From: math.MinInt64, To: d.copied.To}
	if age := d.sent(); age != 0 {
		stood.From = d.when(age).From
	}
	return stood
}

// endedBeforeCycle reports whether a statement was answered before the victim's was sent.
func (d *Snapshot) endedBeforeCycle(s SnapshotStatement) bool {
	return d.cycle != nil && d.when(s.Done).before(*d.cycle)
}

// beganAfterCycle reports whether a statement was sent after the deadlock ended, by a session that survived it and carried
// on.
func (d *Snapshot) beganAfterCycle(s SnapshotStatement) bool {
	return d.cycle != nil && s.Sent != unknownAge && d.cycle.before(d.when(s.Sent))
}

// mayHaveWaited reports whether the times allow the waiter's statement asked to have waited for the holder's statement
// taken: asked must have been running at some time between the start of taken and the end of its transaction.
func mayHaveWaited(waiter *Snapshot, asked SnapshotStatement, holder *Snapshot, taken SnapshotStatement) bool {
	answeredFirst := waiter.when(asked.Done).before(holder.when(taken.Sent))
	releasedFirst := holder.when(taken.Ended).before(waiter.when(asked.Sent))
	return !answeredFirst && !releasedFirst && !holder.beganAfterCycle(taken)
}
