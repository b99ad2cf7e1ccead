package explain

import (
	"fmt"
	"strings"

	"pglockorder/internal/event"
)

// Render writes the DETAIL and HINT that explain a deadlock to its victim. Where is the CONTEXT of the victim's error. It
// leaves out what the victim may not see; see audience.
func Render(d *event.Deadlock, where string) (detail, hint string) {
	a := audienceOf(d, where)
	var text strings.Builder
	text.WriteString("Lock cycle, reconstructed by pglockorder:")
	hint = a.hint(d)
	for i, p := range d.Cycle {
		text.WriteString("\n" + p.Title())
		switch {
		case i == 0:
			text.WriteString(", this transaction")
		case p.Bypassed:
			text.WriteString(", not seen by this proxy")
		}
		if a.maySee(p.Client) {
			writeLocks(&text, a.party(p))
		} else {
			text.WriteString(withheld)
		}
	}
	return text.String() + reference(d.ID), hint
}

const withheld = "\n  (another role's statements are withheld)"

func reference(id event.ID) string {
	return fmt.Sprintf("\npglockorder's log and admin page have it all, under the id %s.", id)
}

func writeLocks(text *strings.Builder, p event.Party) {
	switch {
	case p.Holds.Number > 0:
		text.WriteString("\n  holds  " + guessIf(!p.Certain) + Since(p.Holds))
	case p.Holds.Cause != "":
		text.WriteString("\n  holds  " + p.Holds.Subject())
	case p.Holds.Table != "":
		text.WriteString("\n  holds  an unseen lock on " + p.Holds.Table)
	default:
		text.WriteString("\n  holds  an unseen lock")
	}
	for _, suspect := range p.Suspects {
		text.WriteString("\n     or  (a guess) " + Since(suspect))
	}
	text.WriteString("\n  wants  " + guessIf(p.WantsGuess) + In(p.Wants))
	if p.OutOfOrder {
		text.WriteString("   <- out of order")
	}
}

func guessIf(guess bool) string {
	if guess {
		return "(a guess) "
	}
	return ""
}

// Since describes a lock that is held, and the statement since which it has been held.
func Since(l event.ShownLock) string {
	return fmt.Sprintf("%s  since statement %d, %s ago: %s", l.Subject(), l.Number, event.Ago(l.Age), event.OneLine(l.Text)) + via(l)
}

// In describes a lock that is asked for, and the statement that asks.
func In(l event.ShownLock) string {
	switch {
	case l.Number > 0:
		return fmt.Sprintf("%s  in statement %d: %s", l.Subject(), l.Number, event.OneLine(l.Text)) + via(l)
	case l.Text != "":
		return l.Subject() + "  in its latest statement: " + event.OneLine(l.Text)
	}
	return l.Subject()
}

func via(l event.ShownLock) string {
	if l.Via == nil {
		return ""
	}
	return "\n         by way of " + event.OneLine(l.Via.String())
}

// shownBlockers bounds the blockers that an error names. The log has all.
const shownBlockers = 10

// RenderBlockers describes, for a client whose wait has timed out, the sessions that it waited for.
func RenderBlockers(timeout *event.LockTimeout) string {
	blockers := timeout.Blockers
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
		switch {
		case b.Role == "": // a prepared transaction, or one of the server's own processes
		case timeout.MaySee(b.Client):
			writeBlocker(&text, b)
		default:
			text.WriteString(withheld)
		}
	}
	if more := len(blockers) - shownBlockers; more > 0 {
		fmt.Fprintf(&text, "\nand %d more.", more)
	}
	return text.String() + reference(timeout.ID)
}

func writeBlocker(text *strings.Builder, b event.Blocker) {
	if b.State != "" {
		fmt.Fprintf(text, ", %s, transaction open for %s", b.State, event.Ago(b.TransactionAge))
	}
	if b.Holds != nil {
		held := WithoutBody(*b.Holds)
		held.Text = held.Redacted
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
