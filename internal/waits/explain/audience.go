package explain

import (
	"maps"
	"slices"
	"strings"

	"pglockorder/internal/event"
	"pglockorder/internal/sql/fix"
	"pglockorder/internal/sql/rewrite"
	"pglockorder/policy/lock"
)

// An audience decides what a deadlock's error may show its victim. The log and the admin page have the rest.
//
//   - Another party's statements are shown only to a client that MaySee them, and never with their literals.
//   - A key is shown only if one of the victim's own two statements has named it.
//   - A table is shown only if a statement that the victim sees, or the server's own error, has named it.
//
// A function or a trigger does not count as naming either, since it may lock rows that the victim has no right to know of.
type audience struct {
	victim event.Party
	tables map[string]bool
}

func audienceOf(d *event.Deadlock, where string) audience {
	a := audience{victim: d.Cycle[0], tables: map[string]bool{"": true}}
	for _, p := range d.Cycle {
		for _, l := range []event.ShownLock{p.Holds, p.Wants} {
			isInError := strings.Contains(where, `relation "`+l.Claim.Name+`"`)
			if isInError || a.maySee(p.Client) && isNamedByClient(l) {
				a.tables[l.Table] = true
			}
		}
	}
	return a
}

// isNamedByClient reports whether a client's own SQL named the lock. It is false for a lock taken in a function or a
// trigger, and for one that is known only from the server's report.
func isNamedByClient(l event.ShownLock) bool { return !l.Via.InBody() && !l.Claim.Inferred }

func (a audience) maySee(c event.Client) bool { return c.PID == a.victim.PID || a.victim.MaySee(c) }

// hint words a deadlock's fix, if the victim may see all that it names: its statements and its tables.
func (a audience) hint(d *event.Deadlock) string {
	const elsewhere = "pglockorder's log has the fix."
	seesAll := true
	for _, p := range d.Cycle {
		namesBody := p.Holds.Via.InBody() || p.Wants.Via.InBody()
		if p.Change && (!a.tables[p.Holds.Table] || !a.tables[p.Wants.Table] || namesBody && !a.maySee(p.Client)) {
			return elsewhere
		}
		seesAll = seesAll && a.maySee(p.Client)
	}
	isUnknown := func(l event.LockKind) bool {
		isNamed := func(sql string) bool { return rewrite.FirstTable(sql) == l.Name }
		return l.Origin != lock.Advisory && !a.tables[l.Table()] && (!seesAll || !slices.ContainsFunc(d.Sent, isNamed))
	}
	for i, c := range d.Changes {
		if (i == 0 || d.Quotes(c)) && slices.ContainsFunc(c.Recipe.Locks, isUnknown) {
			return elsewhere
		}
	}
	// A fix from the audit can have sites in any role's code, so only those of this cycle are shown.
	own := d.Remedy
	own.Changes = slices.DeleteFunc(slices.Clone(d.Changes), func(c event.Change) bool { return !d.Quotes(c) })
	quotesStatement := len(d.Changes) > 0 && (d.Changes[0].Action == event.Replace || d.Changes[0].Recipe.Copies != 0)
	switch {
	case seesAll && len(own.Changes) > 0 && d.Quotes(d.Changes[0]):
		return fix.Hint(own)
	case quotesStatement:
		return elsewhere
	}
	return d.Fix
}

// party returns a copy of p without the literals, keys and tables that the victim may not see. The caller has checked
// maySee.
func (a audience) party(p event.Party) event.Party {
	shown := p
	shown.Holds = a.lock(p.Client, p.Holds)
	shown.Wants = a.lock(p.Client, p.Wants)
	shown.Suspects = nil
	for _, l := range p.Suspects {
		shown.Suspects = append(shown.Suspects, a.lock(p.Client, l))
	}
	return shown
}

func (a audience) lock(holder event.Client, l event.ShownLock) event.ShownLock {
	isOwn := holder.PID == a.victim.PID
	if !isOwn {
		l.Text = l.Redacted
	}
	namesRow := func(own event.ShownLock) bool {
		return isNamedByClient(own) && own.Table == l.Table && maps.Equal(own.Key, l.Key)
	}
	knowsKey := isOwn && isNamedByClient(l) || namesRow(a.victim.Holds) || namesRow(a.victim.Wants)
	if !knowsKey {
		l.Key = nil
	}
	if a.tables[l.Table] {
		return l
	}
	return WithoutBody(l)
}

// WithoutBody removes the table and the key from a lock that no client's statement has named, such as one taken in a
// trigger.
func WithoutBody(l event.ShownLock) event.ShownLock {
	if !isNamedByClient(l) {
		l.Table = ""
		l.Key = nil
	}
	return l
}
