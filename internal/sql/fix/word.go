package fix

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"pglockorder/internal/event"
	"pglockorder/internal/sql/rewrite"
	"pglockorder/policy/lock"
)

// maxQuoted is the length of the longest SQL that a remedy's sentence quotes. Its changes have all of it.
const maxQuoted = 400

// First returns the weakest remedy for a cycle. For a rule's violation, the cycle is the one party that broke it.
func First(cycle []Contender, order AgreedOrder) event.Remedy {
	for _, o := range Options(cycle) {
		if changes, applies := o.Changes(cycle, order, nil); applies && (o.Kind != event.OneAtATime || len(cycle) > 1) {
			return o.Word(cycle, changes)
		}
	}
	return ByHand(cycle[0])
}

// Word makes the remedy of an option, given all its changes.
func (o Option) Word(cycle []Contender, changes []event.Change) event.Remedy {
	p := cycle[max(o.Party, 0)]
	for _, other := range slices.Backward(cycle) {
		if o.Party == Everyone && other.wanted().Fingerprint == changes[0].Recipe.Serves && other.How != InOrder {
			p = other
		}
	}
	sentence := o.sentence(p, changes[0])
	if body := cmp.Or(p.wanted().Body, p.held().Body); body != "" {
		sentence += " (one of the two locks is taken in " + body + ")"
	}
	if sql := event.OneLine(rewrite.WithoutComments(changes[0].SQL)); len(sql) <= maxQuoted && changes[0].Action != event.SortRows && changes[0].Action != event.MoveAhead {
		sentence += ": " + sql
	}
	return event.Remedy{Fix: sentence + ".", FixSQL: changes[0].SQL, FixKind: o.Kind, Changes: changes}
}

// Sites returns the changes as a reader needs them. It leaves out any that differ only in the statement which they serve.
func Sites(changes []event.Change) (sites []event.Change) {
	for _, change := range changes {
		isSame := func(c event.Change) bool { return c.Statement == change.Statement && c.SQL == change.SQL }
		if !slices.ContainsFunc(sites, isSame) {
			sites = append(sites, change)
		}
	}
	return sites
}

func (o Option) sentence(p Contender, first event.Change) string {
	wanted, held := p.wanted(), p.held()
	switch o.Kind {
	case event.WeakerLock:
		return "Write FOR NO KEY UPDATE instead of FOR UPDATE, which blocks foreign key checks"
	case event.LeaveKeyOut:
		return "Leave the conflict key out of the upsert's SET, where it locks the row FOR UPDATE and blocks foreign key checks"
	case event.SkipConflict:
		return "Add ON CONFLICT DO NOTHING, and treat a result of no rows as the conflict"
	case event.Concurrently:
		return "Refresh the view concurrently, which lets readers in and needs a unique index on it"
	case event.OwnTransaction:
		return "Run the DDL in a transaction of its own, and skip it when it would change nothing"
	case event.SameGate:
		return "Begin with the lock that the other path takes first"
	case event.StrongestFirst:
		return "Take the strongest lock first"
	case event.OneAtATime:
		return "Let these transactions run one at a time, by beginning each with the same lock"
	case event.TableOrder:
		return tableOrderSentence(wanted, held, first)
	}
	switch {
	case first.Action == event.SortRows && wanted.isAdvisory():
		return "Take advisory locks in rising key order: sort the keys, then lock them one by one"
	case first.Action == event.SortRows:
		return fmt.Sprintf("Write the rows of %s in one order: sort them by %s before sending them", wanted.Table(), describeKey(first.Recipe.Locks[0]))
	case first.Recipe.Rewrite != nil:
		return fmt.Sprintf("Have the statement lock the rows of %s in key order", wanted.Table())
	}
	return fmt.Sprintf("Lock the rows of %s in key order first", wanted.Table())
}

func tableOrderSentence(wanted, held PartyStep, first event.Change) string {
	order := fmt.Sprintf("Lock %s before %s", wanted.Table(), held.Table())
	if wanted.isAdvisory() {
		order = "Take the advisory lock before locking " + held.Table()
	}
	switch {
	case first.Action == event.MoveAhead:
		return order + ", by moving this statement ahead of the earlier one"
	case first.Recipe.Rewrite != nil:
		return order + ", by naming it first in the locking clause"
	case wanted.Origin == lock.Cascade:
		return fmt.Sprintf("Lock the rows of %s that the cascade will reach before locking %s", wanted.Table(), held.Table())
	}
	return order
}

// ByHand returns the remedy for a party that no option serves.
func ByHand(p Contender) event.Remedy {
	wanted, held := p.wanted(), p.held()
	var sentence string
	switch {
	case p.How == Snapshot:
		sentence = "Have the migration tool poll pg_try_advisory_lock, or start only one runner: " +
			"a session that waits in pg_advisory_lock keeps a snapshot, which the index build waits for."
		wanted = held
	case wanted.Origin == lock.DDL || held.Origin == lock.DDL:
		sentence = "Run the DDL in a transaction of its own, under a lock_timeout below deadlock_timeout, and retry it."
	case wanted.Name == "" || held.Name == "":
		sentence = "A function, a trigger or another client takes one of these locks out of sight, so lock the rows that it touches first, in key order."
	case wanted.Table() == held.Table():
		sentence = fmt.Sprintf("Have every transaction lock its rows of %s first, in one order.", wanted.Table())
	default:
		sentence = fmt.Sprintf("Have every transaction lock its rows of %s first, and then those of %s.", wanted.Table(), held.Table())
	}
	remedy := event.Remedy{Fix: sentence}
	if wanted.Statement != "" {
		remedy.Changes = []event.Change{mender{Contender: p}.change(wanted, event.ByHand, "")}
	}
	return remedy
}

// ForUnreadCatalog stands in for the fix of a deadlock whose statements could not be analysed for lack of their tables' definitions.
func ForUnreadCatalog() event.Remedy {
	return event.Remedy{Fix: "pglockorder could not read the definitions of these tables, so it cannot tell which locks crossed. " +
		"Its log and `pglockorder doctor` say why."}
}

// ForQueue gives the hint for a statement that the proxy has cancelled because traffic queued behind it.
func ForQueue(sql string) string {
	const why = "Reads or writes were queueing behind it, so pglockorder applied ddl.lock_timeout. "
	if rewrite.Mentions(sql, "detach") && rewrite.Mentions(sql, "concurrently") {
		return why + "The partition may be left pending: once the blockers have ended, run ALTER TABLE ... DETACH PARTITION ... FINALIZE."
	}
	return why + "Try again once the blockers have ended."
}

// instructions gives the words that go before the statement of a change, and before its SQL.
var instructions = map[event.ChangeAction][2]string{
	event.Replace:   {"change", "to"},
	event.RunBefore: {"before", "run"},
	event.MoveAhead: {"before", "move"},
	event.SortRows:  {"sort", "as"},
	event.ByHand:    {"change", ""},
}

// Lines words each site of a remedy, as two lines.
func Lines(r event.Remedy) (lines []string) {
	for _, c := range Sites(r.Changes) {
		forStatement, forSQL := instructions[c.Action][0], instructions[c.Action][1]
		line := fmt.Sprintf("%-6s %s", forStatement, event.OneLine(c.Statement))
		if c.CallSite != "" {
			line += "   (at " + event.OneLine(c.CallSite) + ")"
		}
		lines = append(lines, line)
		if c.Action != event.ByHand && c.Action != event.SortRows {
			lines = append(lines, fmt.Sprintf("%6s %s", forSQL, event.OneLine(rewrite.WithoutComments(c.SQL))))
		}
	}
	return lines
}

// Hint words a remedy for an error: its sentence, and then its sites unless the sentence says all.
func Hint(r event.Remedy) string {
	const maxLines = 8
	lines := Lines(r)
	isQuoted := len(lines) == 2 && r.Changes[0].Action == event.Replace && len(event.OneLine(r.FixSQL)) <= maxQuoted
	if isQuoted || r.FixKind == "" {
		return r.Fix
	}
	return r.Fix + "\n  " + strings.Join(lines[:min(len(lines), maxLines)], "\n  ")
}
