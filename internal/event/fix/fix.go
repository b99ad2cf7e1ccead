// Package fix writes the advice, and the SQL, that errors and reports give for each kind of lock order problem.
package fix

import (
	"fmt"
	"strings"

	"pglockorder/internal/event"
	"pglockorder/policy"
	"pglockorder/policy/lock"
)

// Strengthened is put before the fix when the transaction did lock the row in advance, but in too weak a mode.
const Strengthened = "The row is held only FOR NO KEY UPDATE, and this statement needs FOR UPDATE. "

// BulkComesLate is put after the fix for a statement that locks several rows in no fixed order, if the transaction already
// holds rows of that table.
const BulkComesLate = " An earlier statement has locked rows of this table too: to keep the order across both, run the sorted SELECT ahead of that one."

// say returns a remedy that has no SQL of its own.
func say(format string, args ...any) event.Remedy {
	return event.Remedy{Fix: fmt.Sprintf(format, args...)}
}

// propose returns a remedy that proposes a statement. sql is appended to args, so it fills the format's last %s.
func propose(sql, format string, args ...any) event.Remedy {
	return event.Remedy{Fix: fmt.Sprintf(format, append(args, sql)...), FixSQL: sql}
}

// ForRule gives the fix for a request that broke a rule. held is the zero value if no held lock is involved.
func ForRule(rule policy.Rule, wants, held event.LockKind) event.Remedy {
	switch {
	case rule == policy.LockUpgrade:
		return upgrade(wants, held)
	case rule == policy.TableOrder:
		return earlier(wants, held)
	case rule == policy.ForeignKeyOrder && wants.Origin == lock.Cascade:
		return cascade(wants, held)
	case rule == policy.ForeignKeyOrder:
		return parents(wants, held)
	case rule == policy.UnorderedBulk:
		return bulk(wants)
	}
	return inKeyOrder(wants, held)
}

// ForOneStatement gives the fix for a statement that by itself locks two tables out of order.
func ForOneStatement(wants, held event.LockKind) event.Remedy {
	first := lockFirst(wants, wants.Mode)
	if wants.Origin == lock.Select && held.Origin == lock.Select {
		return propose(first, "Lock %s before %s: name it first in the OF list of the locking clause, or begin with %s.", wants.Table(), held.Table())
	}
	return say("Lock %s before %s: split the statement in two, or change the order of its parts.", wants.Table(), held.Table())
}

// ForSnapshot is the fix for an index that is built concurrently under an advisory lock.
var ForSnapshot = say("A session that waits in pg_advisory_lock keeps a snapshot, which the index build waits for. " +
	"Have the migration tool poll pg_try_advisory_lock instead, or start only one runner.")

// ForLoop gives the fix for a loop that goes back to a table.
func ForLoop(wants event.LockKind) event.Remedy {
	if isNew(wants) || wants.Origin == lock.Advisory {
		return say("Finish with %s before going on to other tables, or have the loop take its items in one order.", wants.Table())
	}
	return propose(lockFirst(wants, wants.Mode), "Lock the loop's rows of %s before it starts: %s.", wants.Table())
}

// ForValues gives the fix for two values that are written in both orders.
func ForValues(wants event.LockKind) event.Remedy {
	return say("Sort the values before writing them to %s, so that every transaction takes them in one order.", wants.Table())
}

// ForExclusion gives the fix for inserts that wait for each other in an exclusion constraint.
func ForExclusion(wants event.LockKind) event.Remedy {
	return say("End the INSERT into %s with ON CONFLICT DO NOTHING, and treat no row as a conflict; or lock the parent row first.", wants.Table())
}

// isNew reports whether the rows to lock may not exist yet, so that no SELECT can lock them beforehand.
func isNew(c event.LockKind) bool { return c.Origin == lock.Insert || c.Origin == lock.Upsert }

// ForQueue gives the hint for a statement that the proxy has cancelled because traffic queued behind it.
func ForQueue(sql string) string {
	const why = "Reads or writes were queueing behind it, so pglockorder applied ddl.lock_timeout. "
	if lower := strings.ToLower(sql); strings.Contains(lower, "detach") && strings.Contains(lower, "concurrently") {
		return why + "The partition may be left pending: once the blockers have ended, run ALTER TABLE ... DETACH PARTITION ... FINALIZE."
	}
	return why + "Try again once the blockers have ended."
}

// bulk gives the fix for a statement that locks several rows in no fixed order. The fix works with any WHERE clause.
func bulk(wants event.LockKind) event.Remedy {
	switch wants.Origin {
	case lock.Select:
		return say("Lock the rows in key order: put ORDER BY %s before %s.", sortKey(wants), wants.Mode)
	case lock.Upsert:
		return propose(lockFirst(wants, wants.Mode), "%s Before a MERGE, run %s.", inKeyOrder(wants, event.LockKind{}).Fix)
	case lock.Insert:
		return inKeyOrder(wants, event.LockKind{})
	case lock.Cascade:
		return propose(lockWhere("1", wants, "...", wants.Mode),
			"Delete the rows of %s that the cascade would reach yourself, in key order, first locking them with %s.", wants.Table())
	}
	columns, row := keyColumns(wants)
	if columns == "" {
		columns = "ctid"
		row = "ctid"
	}
	return propose(lockWhere(columns, wants, "...", wants.Mode), "Lock the rows in key order, by moving the condition into a subquery: WHERE %s IN (%s).", row)
}

// ForUnreadCatalog stands in for the fix of a deadlock whose statements could not be analysed for lack of their tables' definitions.
func ForUnreadCatalog() event.Remedy {
	return say("pglockorder could not read the definitions of these tables, so it cannot tell which locks crossed. " +
		"Its log and `pglockorder doctor` say why.")
}

// ForCrossing gives the fix for a transaction of a cycle that held one lock and asked for another.
func ForCrossing(wants, held event.LockKind, sameRow bool) event.Remedy {
	switch {
	case wants.Origin == lock.DDL || held.Origin == lock.DDL:
		return migration(wants, held)
	case wants.Name == "" || held.Name == "":
		return say("A function, a trigger or another client takes one of these locks out of sight. " +
			"Lock the rows that it touches first, in key order, with SELECT ... ORDER BY ... FOR NO KEY UPDATE.")
	case wants.Inferred || held.Inferred:
		return say("A function, a trigger or another client takes one of these locks out of sight. Have every transaction lock %s "+
			"first, in key order, with SELECT ... ORDER BY ... FOR NO KEY UPDATE.", rowsOf(wants, held))
	case wants.Table() != held.Table() && wants.Origin == lock.Cascade:
		return cascade(wants, held)
	case wants.Table() != held.Table():
		return earlier(wants, held)
	case sameRow || wants.Mode.OnTable() || held.Mode.OnTable():
		return upgrade(wants, held)
	case isPin(wants) || isPin(held):
		return parents(wants, held)
	}
	return inKeyOrder(wants, held)
}

func rowsOf(wants, held event.LockKind) string {
	if wants.Table() == held.Table() {
		return "its rows of " + wants.Table()
	}
	return fmt.Sprintf("its rows of %s and then of %s", wants.Table(), held.Table())
}

func cascade(wants, held event.LockKind) event.Remedy {
	return propose(lockWhere("1", wants, "...", wants.Mode),
		"The statement cascades into %s. Delete or lock those rows yourself before touching %s: %s.", wants.Table(), held.Table())
}

// isPin reports whether the lock is the FOR KEY SHARE that a foreign-key check takes on a parent row.
func isPin(c event.LockKind) bool { return c.Origin == lock.ForeignKey || c.Origin == lock.Recheck }

func inKeyOrder(wants, held event.LockKind) event.Remedy {
	switch wants.Origin {
	case lock.Advisory:
		return say("Take advisory locks in rising key order: sort the keys, then lock them one by one.")
	case lock.Upsert, lock.Insert:
		return say("Write the rows of %s in key order: sort them by %s before sending them, or end the INSERT's SELECT with ORDER BY %[2]s.",
			wants.Table(), sortKey(wants))
	}
	if held.Origin == lock.Upsert && held.Name != "" {
		return say("Write the rows of %s in key order: sort them by %s first. They may not exist yet, so no SELECT can lock them.", wants.Table(), sortKey(wants))
	}
	mode := wants.Mode
	if held.Name != "" && held.Origin != lock.Insert && !held.Mode.OnTable() {
		mode = max(mode, held.Mode)
	}
	return propose(lockFirst(wants, mode), "Lock the rows in key order first: %s.")
}

func earlier(wants, held event.LockKind) event.Remedy {
	switch {
	case wants.Origin == lock.Advisory:
		return say("Take the advisory lock before locking anything in %s: move it to the start of the transaction.", held.Table())
	case wants.Origin == lock.Insert || wants.Origin == lock.Upsert || wants.Mode.OnTable():
		return say("Lock %s before %s: move this statement ahead of the earlier one.", wants.Table(), held.Table())
	}
	return propose(lockFirst(wants, wants.Mode),
		"Lock %s before %s: move this statement ahead of the earlier one, or begin with %s.", wants.Table(), held.Table())
}

func upgrade(wants, held event.LockKind) event.Remedy {
	switch {
	case wants.Origin == lock.Advisory:
		return say("Take the exclusive advisory lock from the start, instead of the shared one.")
	case wants.Mode.OnTable():
		return propose(lockTable(wants, selfExclusive(wants.Mode)), "Take the strongest lock first: begin with %s.")
	case held.Mode.OnTable():
		return propose(lockTable(wants, selfExclusive(held.Mode)), "Take the strongest lock first: use %s for the earlier lock.")
	case isPin(held) && wants.Origin == lock.Select:
		return say("Write FOR NO KEY UPDATE instead of FOR UPDATE: it does not conflict with the foreign key's lock. " +
			"If the row is to be deleted or its key changed, lock it FOR UPDATE before writing its children.")
	}
	return propose(lockFirst(wants, wants.Mode), "Take the strongest lock first: put %s ahead of the earlier statement.")
}

// selfExclusive strengthens a table lock so that two transactions cannot both hold it and then both write.
func selfExclusive(mode lock.Mode) lock.Mode { return max(mode, lock.ShareRowExclusive) }

func parents(wants, held event.LockKind) event.Remedy {
	remedy := propose(lockFirst(wants, lock.ForUpdate), "Lock every parent row in key order before writing children: %s.")
	if wants.Origin == lock.Select || held.Origin == lock.Select {
		remedy.Fix = "Write FOR NO KEY UPDATE instead of FOR UPDATE, unless the row is to be deleted or its key changed. Otherwise: " + remedy.Fix
	}
	return remedy
}

func migration(wants, held event.LockKind) event.Remedy {
	if wants.Name == "" || held.Name == "" || wants.Table() == held.Table() {
		return say("Run the DDL first in a transaction of its own, under a lock_timeout below deadlock_timeout, and retry it.")
	}
	return say("Change %s and %s in separate transactions, or have the migration LOCK them in the order that the application uses them.",
		held.Table(), wants.Table())
}
