package policy_test

import (
	"fmt"
	"strings"
	"testing"

	"pglockorder/policy"
	"pglockorder/policy/lock"
)

var (
	byID   = &lock.Key{ID: 1, Columns: []lock.KeyColumn{{Name: "id"}}, Unique: true}
	byWord = &lock.Key{ID: 2, Columns: []lock.KeyColumn{{Name: "word"}}, Unique: true, Order: lock.Linguistic}

	advisory = &lock.Table{Name: lock.AdvisoryName, Key: byID, Rank: 1}
	users    = &lock.Table{ID: 1, Name: "users", Key: byID, Rank: 2}
	orders   = &lock.Table{ID: 2, Name: "orders", Key: byID, Rank: 3}
	items    = &lock.Table{ID: 3, Name: "items", Key: byID, Rank: 4, GuardedBy: []uint32{2}}
	counters = &lock.Table{ID: 4, Name: "counters", Key: byID, Rank: 5, AnyOrder: true}
	words    = &lock.Table{ID: 5, Name: "words", Key: byWord, Rank: 6}
	unlisted = &lock.Table{ID: 6, Name: "unlisted", Key: byID}
)

func rows(t *lock.Table, origin lock.Origin, mode lock.Mode, ids ...byte) lock.Request {
	r := lock.Request{Claim: lock.Claim{Table: t, Key: t.Key, Mode: mode, Origin: origin, Proof: lock.Granted, Reach: lock.Reach{Single: len(ids) == 1}}, Named: len(ids) > 0}
	for _, id := range ids {
		r.Rows = append(r.Rows, lock.RowKey{id})
	}
	return r
}

func update(t *lock.Table, ids ...byte) lock.Request {
	return rows(t, lock.Update, lock.ForNoKeyUpdate, ids...)
}
func remove(t *lock.Table, id byte) lock.Request { return rows(t, lock.Delete, lock.ForUpdate, id) }
func insert(t *lock.Table, id byte) lock.Request { return rows(t, lock.Insert, lock.ForUpdate, id) }
func share(t *lock.Table, id byte) lock.Request  { return rows(t, lock.Select, lock.ForShare, id) }
func refer(t *lock.Table, id byte) lock.Request {
	return rows(t, lock.ForeignKey, lock.ForKeyShare, id)
}
func advise(key byte) lock.Request { return rows(advisory, lock.Advisory, lock.AdvisoryExclusive, key) }

func with(r lock.Request, change func(*lock.Request)) lock.Request {
	change(&r)
	return r
}

func noWait(r *lock.Request)    { r.NoWait = true }
func unordered(r *lock.Request) { r.Sequence = lock.Unordered }
func lasting(r *lock.Request)   { r.Session = true }

// judge runs each request as a statement that succeeds, and spells the violations of the last.
func judge(p policy.Policy, requests []lock.Request) string {
	held := policy.Held{Transaction: &lock.Ledger{}, Session: &lock.Ledger{}}
	var found []string
	for i := range requests {
		r := &requests[i]
		ledger := held.Transaction
		ref := ledger.Open(lock.LedgerStatement{Number: i + 1})
		var verdict policy.Verdict
		p.Check(held, r, &verdict)
		found = nil
		for _, v := range verdict.Violations {
			found = append(found, fmt.Sprint(v.Action, " ", v.Rule))
		}
		if r.Session {
			ledger = held.Session
			ref = ledger.Open(lock.LedgerStatement{Number: i + 1})
		}
		ledger.Add(r)
		ledger.Settle(ref, lock.Outcome{Rows: int64(len(r.Rows))})
	}
	return strings.Join(found, ", ")
}

func enforcing() policy.Policy {
	p := policy.Default()
	p.Enforce = true
	return p
}

func TestRules(t *testing.T) {
	type requests = []lock.Request
	search := with(rows(users, lock.Select, lock.ForUpdate), func(r *lock.Request) { r.Sequence = lock.Sorted })
	for name, c := range map[string]struct {
		requests requests
		want     string
	}{
		"tables in order":                  {requests{update(users, 9), update(orders, 1)}, ""},
		"tables out of order":              {requests{update(orders, 1), update(users, 1)}, "reject table_order"},
		"an unlisted table has no place":   {requests{update(unlisted, 1), update(users, 1)}, ""},
		"rows in order":                    {requests{update(users, 1), update(users, 2)}, ""},
		"rows out of order":                {requests{update(users, 2), update(users, 1)}, "reject row_order"},
		"rows listed out of order":         {requests{rows(users, lock.Upsert, lock.ForNoKeyUpdate, 2, 1)}, "reject row_order"},
		"rows of an unlisted table":        {requests{update(unlisted, 2), update(unlisted, 1)}, "log row_order"},
		"rows under a collation":           {requests{update(words, 2), update(words, 1)}, "log row_order"},
		"rows with key: none":              {requests{update(counters, 2), update(counters, 1)}, ""},
		"rows under their guard":           {requests{update(orders, 1), update(items, 2), update(items, 1)}, ""},
		"rows under a shared guard":        {requests{share(orders, 1), update(items, 2), update(items, 1)}, "reject row_order"},
		"rows after an ordered search":     {requests{search, update(users, 2), update(users, 1)}, ""},
		"a row that is held":               {requests{update(users, 1), update(orders, 1), update(users, 1)}, ""},
		"a row that is held too weakly":    {requests{update(users, 1), update(users, 2), remove(users, 1)}, "reject row_order"},
		"a row that is its own":            {requests{insert(users, 1), update(users, 2), update(users, 1)}, ""},
		"new rows in any order":            {requests{insert(users, 2), insert(users, 1)}, ""},
		"NOWAIT":                           {requests{update(users, 2), with(update(users, 1), noWait)}, ""},
		"what NOWAIT got":                  {requests{with(update(users, 2), noWait), update(users, 1)}, "reject row_order"},
		"an upgrade":                       {requests{share(users, 1), update(users, 1)}, "reject lock_upgrade"},
		"no upgrade when held exclusively": {requests{update(users, 1), refer(users, 1), remove(users, 1)}, ""},
		"an upgrade of a foreign key":      {requests{refer(users, 1), remove(users, 1)}, "reject lock_upgrade"},
		"an update after a foreign key":    {requests{refer(users, 2), update(users, 1)}, ""},
		"a delete below a foreign key":     {requests{refer(users, 2), remove(users, 1)}, "log foreign_key_order"},
		"a foreign key below a delete":     {requests{remove(users, 2), refer(users, 1)}, "log foreign_key_order"},
		"a cascade into an earlier table":  {requests{update(orders, 1), rows(users, lock.Cascade, lock.ForUpdate)}, "log foreign_key_order"},
		"a table lock over its own rows":   {requests{update(users, 1), rows(users, lock.LockTable, lock.Share)}, "reject lock_upgrade"},
		"rows under a table lock":          {requests{rows(users, lock.LockTable, lock.Exclusive), update(users, 2), update(users, 1)}, ""},
		"advisory keys out of order":       {requests{advise(2), advise(1)}, "reject advisory_order"},
		"below a session's advisory key":   {requests{with(advise(2), lasting), advise(1)}, "reject advisory_order"},
		"a session's advisory key again":   {requests{with(advise(1), lasting), advise(2), advise(1)}, ""},
		"an advisory lock after a table":   {requests{update(users, 1), advise(1)}, "reject table_order"},
		"rows in the planner's order":      {requests{with(update(users, 1, 2), unordered)}, "log unordered_bulk"},
		"one new row among them":           {requests{update(users, 1), with(update(users, 1, 2), unordered)}, ""},
	} {
		if got := judge(enforcing(), c.requests); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestActions(t *testing.T) {
	falling := []lock.Request{update(users, 2), update(users, 1)}
	for _, c := range []struct {
		action  policy.Action
		enforce bool
		want    string
	}{
		{policy.Off, true, ""},
		{policy.Log, true, "log row_order"},
		{policy.Warn, false, "warn row_order"},
		{policy.Reject, false, "log row_order"},
		{policy.Reject, true, "reject row_order"},
	} {
		p := policy.Policy{Enforce: c.enforce}
		p.Set(policy.RowOrder, c.action)
		if got := judge(p, falling); got != c.want {
			t.Errorf("%s, enforce %t: got %q, want %q", c.action, c.enforce, got, c.want)
		}
	}
}

func TestTheEarliestRuleNamesTheRejection(t *testing.T) {
	v := policy.Verdict{Violations: []policy.Breach{
		{Rule: policy.RowOrder, Action: policy.Reject},
		{Rule: policy.LockUpgrade, Action: policy.Log},
		{Rule: policy.TableOrder, Action: policy.Reject},
	}}
	if got := v.Rejection().Rule; got != policy.TableOrder {
		t.Errorf("got %s", got)
	}
}

func TestWhatOnlyAResultShowsIsNeverRejected(t *testing.T) {
	p := enforcing()
	p.Set(policy.UnorderedBulk, policy.Reject)
	search := with(update(users), unordered)
	var v policy.Verdict
	p.CheckCount(&search.Claim, 1, &v)
	if len(v.Violations) > 0 {
		t.Errorf("one row gave %+v", v)
	}
	p.CheckCount(&search.Claim, 2, &v)
	if len(v.Violations) != 1 || v.Violations[0].Action != policy.Log {
		t.Errorf("two rows gave %+v", v)
	}
}
