package track

import (
	"fmt"
	"slices"
	"strings"

	"pglockorder/config"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/redact"
	"pglockorder/policy/lock"
)

var stateNames = [...]string{
	lock.Pending:  "pending",
	lock.Held:     "held",
	lock.Likely:   "likely",
	lock.Absent:   "absent",
	lock.Missed:   "missed",
	lock.Waiting:  "deferred",
	lock.Resolved: "resolved",
	lock.Released: "released",
}

// String prints all that the tracker believes, for tests and debugging:
//
//	transaction: block, 1 savepoints
//	  1: UPDATE seats SET n = 1 WHERE id = 7
//	     seats(id=7) FOR NO KEY UPDATE held
func (t *Tracker) String() string {
	var out strings.Builder
	for txn := t.running; txn != nil; txn = txn.next {
		fmt.Fprintf(&out, "transaction: %s\n", strings.Join(txn.traits(), ", "))
		printLedger(&out, &txn.scope.Ledger)
	}
	if t.running == nil {
		out.WriteString("no transaction\n")
	}
	var lasting strings.Builder
	printLedger(&lasting, &t.sessionLocks)
	if lasting.Len() > 0 {
		out.WriteString("session:\n" + lasting.String())
	}
	for v := range VariableCount {
		if t.IsSet(v) {
			fmt.Fprintf(&out, "%s = %s\n", v, t.Value(v))
		}
	}
	return out.String()
}

func (txn *transaction) traits() []string {
	traits := []string{"implicit"}
	if txn.explicit {
		traits[0] = "block"
	}
	if txn.savepoint != nil {
		traits = append(traits, fmt.Sprintf("%d savepoints", txn.savepoint.depth))
	}
	for name, has := range map[string]bool{
		"failed":      txn.failed,
		"not judged":  txn.unjudged,
		"hides locks": txn.scope.hides,
	} {
		if has {
			traits = append(traits, name)
		}
	}
	slices.Sort(traits[1:])
	return traits
}

// printLedger lists each lock under the first statement that took it.
func printLedger(out *strings.Builder, l *lock.Ledger) {
	view := redact.View{Values: config.AllValues}
	byStatement := make([][]lock.Lock, l.Statements())
	for i := range l.Len() {
		byStatement[l.At(i).Statement] = append(byStatement[l.At(i).Statement], l.At(i))
	}
	printed := map[string][]lock.Lock{}
	for i, locks := range byStatement {
		heading := fmt.Sprintf("  %d: %s\n", l.Statement(i).Number, l.Statement(i).Text)
		for _, held := range locks {
			subject := view.Lock(event.ClaimOf(held.Claim), held.Value, event.ShownStatement{}).Subject()
			repeats := func(earlier lock.Lock) bool {
				return earlier.Mode.Covers(held.Mode) && (earlier.State == lock.Held || earlier.State == held.State)
			}
			named, thing := held.Value != nil, subject
			if held.Mode.OnTable() {
				named, thing = true, held.Table.String()
			}
			if held.State == lock.Released || named && slices.ContainsFunc(printed[thing], repeats) {
				continue
			}
			printed[thing] = append(printed[thing], held)
			if !held.Mode.OnTable() {
				subject += " " + held.Mode.String()
			}
			fmt.Fprintf(out, "%s     %s %s%s\n", heading, subject, stateNames[held.State], printSite(held.Via))
			heading = ""
		}
	}
}

func printSite(via *lock.BodySite) string {
	switch {
	case via == nil:
		return ""
	case via.May:
		return " (perhaps, in " + via.String() + ")"
	}
	return " (in " + via.String() + ")"
}
