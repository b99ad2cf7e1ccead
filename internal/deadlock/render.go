package deadlock

import (
	"fmt"
	"maps"
	"strings"

	"pglockorder/internal/event"
)

// Render words a cycle for its victim. The victim sees the statements of others only if they share its
// role and database, never their values, and no key that is not one of its own two.
func Render(d *event.Deadlock) string {
	victim := d.Cycle[0]
	var text strings.Builder
	text.WriteString("Lock cycle, reconstructed by pglockorder:")
	for i, p := range d.Cycle {
		show := func(l event.Lock) event.Lock {
			if i == 0 {
				return l
			}
			own := func(o event.Lock) bool { return o.Table == l.Table && maps.Equal(o.Key, l.Key) }
			if !own(victim.Holds) && !own(victim.Wants) {
				l.Key = nil
			}
			return Withhold(l, victim.Trusts(p.Client))
		}
		text.WriteString("\n" + p.Title())
		switch {
		case i == 0:
			text.WriteString(", this transaction")
		case p.Bypassed:
			text.WriteString(", not seen by this proxy")
		}
		if holds := show(p.Holds); holds.Number == 0 && holds.Table != "" {
			text.WriteString("\n  holds  an unseen lock on " + holds.Table)
		} else if holds.Number == 0 {
			text.WriteString("\n  holds  an unseen lock")
		} else {
			text.WriteString("\n  holds  " + guessIf(!p.Certain) + Since(holds))
		}
		for _, suspect := range p.Suspects {
			text.WriteString("\n     or  (a guess) " + Since(show(suspect)))
		}
		text.WriteString("\n  wants  " + guessIf(p.WantsGuess) + In(show(p.Wants)))
		if p.OutOfOrder {
			text.WriteString("   <- out of order")
		}
	}
	return text.String()
}

func guessIf(guess bool) string {
	if guess {
		return "(a guess) "
	}
	return ""
}

// Withhold strips from another session's lock what a client may not see of its statement.
func Withhold(l event.Lock, trusted bool) event.Lock {
	l.Text = l.Redacted
	if !trusted && l.Text != "" {
		l.Text = "(another role's statement: see pglockorder's log)"
		l.Via = nil
	}
	return l
}

// Since words a lock that is held.
func Since(l event.Lock) string {
	return fmt.Sprintf("%s  since statement %d, %s ago: %s", l.Subject(), l.Number, event.Ago(l.Age), indent(l.Text)) + via(l)
}

// In words a lock that is asked for.
func In(l event.Lock) string {
	switch {
	case l.Number > 0:
		return fmt.Sprintf("%s  in statement %d: %s", l.Subject(), l.Number, indent(l.Text)) + via(l)
	case l.Text != "":
		return l.Subject() + "  in its latest statement: " + indent(l.Text)
	}
	return l.Subject()
}

func via(l event.Lock) string {
	if l.Via == nil {
		return ""
	}
	return "\n         by way of " + event.OneLine(l.Via.String())
}

// indent keeps a line of SQL from passing for a line of the report.
func indent(sql string) string {
	return strings.NewReplacer("\r\n", "\n         ", "\n", "\n         ", "\r", "\n         ").Replace(strings.TrimSpace(sql))
}

// shownBlockers bounds the blockers that an error names. The log has all.
const shownBlockers = 10

// RenderBlockers words, for a client whose wait has timed out, the sessions that it waited for.
func RenderBlockers(waiter event.Client, blockers []event.Blocker) string {
	if len(blockers) == 0 {
		return "pglockorder could not see who held the lock."
	}
	var text strings.Builder
	text.WriteString("Blocked by:")
	for _, b := range blockers[:min(len(blockers), shownBlockers)] {
		text.WriteString("\n" + b.Title())
		if b.Queued {
			text.WriteString(", itself waiting")
		}
		if b.State != "" && b.GID == "" {
			fmt.Fprintf(&text, ", %s, transaction open for %s", b.State, event.Ago(b.TransactionAge))
		}
		if b.Holds != nil {
			held := Withhold(*b.Holds, waiter.Trusts(b.Client))
			held.Key = nil
			verb := "holds"
			if b.Ahead {
				verb = "is first in the queue for"
			}
			text.WriteString("\n  " + verb + "  " + guessIf(!b.Certain) + Since(held))
		}
		if b.SameClient {
			text.WriteString("\n  It comes from the same client host and application: one request may be waiting for its own other connection.")
		}
	}
	if more := len(blockers) - shownBlockers; more > 0 {
		fmt.Fprintf(&text, "\nand %d more: see pglockorder's log.", more)
	}
	return text.String()
}
