package planner

import (
	"slices"

	"pglockorder/internal/sql/catalog"
	"pglockorder/policy/lock"
)

// This file plans the functions that a table calls other than by triggers: in policies, defaults and CHECK constraints.

// policyEvents maps pg_policy.polcmd to the event that a policy is for. SELECT policies are not listed: every statement is
// assumed to read the table, so they always apply.
var policyEvents = map[string]catalog.Events{"a": catalog.OnInsert, "w": catalog.OnUpdate, "d": catalog.OnDelete}

// applyPolicies plans the tables that a table's row security policies read and the functions that they call. The event is 0 for
// a read. Whether a policy applies to the session's role is not known, so its locks are marked doubtful.
func (p *planner) applyPolicies(t *table, event catalog.Events) {
	for _, policy := range t.Policies {
		applies := policy.Command == "*" || policy.Command == "r" || policyEvents[policy.Command]&event != 0
		seen := policyName{t.OID, policy.Name}
		if !applies || p.onlyNames || slices.Contains(p.policies, seen) {
			continue
		}
		p.policies = append(p.policies, seen)
		enter := func() *frame {
			f := p.enter()
			f.site.Policy = policy.Name
			f.doubt()
			return f
		}
		p.addReads()
		for _, oid := range policy.Reads {
			if read := p.table(oid); read != nil {
				target := p.add(p.tableLock(read, lock.AccessShare, lock.Read))
				target.Via = &enter().site
				target.Doubtful = true
			}
		}
		for _, function := range policy.Functions {
			p.runNamed(enter(), function)
		}
	}
}

type policyName struct {
	table uint32
	name  string
}

// applyDefaults plans the functions that fill in the columns which an INSERT leaves out.
func (p *planner) applyDefaults(t *table, isGiven func(column string) bool) {
	for _, d := range t.Defaults {
		if !isGiven(d.Column) {
			f := p.enter()
			f.site.May = true
			p.runNamed(f, d.Function)
		}
	}
}

// applyChecks plans the functions of CHECK constraints, which run for every row that is inserted or updated.
func (p *planner) applyChecks(t *table) {
	for _, function := range t.Checks {
		f := p.enter()
		f.firing.byRow = f.firing.byRow || p.frame == nil
		f.site.May = f.site.May || p.frame != nil
		p.runNamed(f, function)
	}
}
