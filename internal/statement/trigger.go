package statement

import (
	"slices"

	"pglockorder/internal/catalog"
	"pglockorder/internal/keyvalue"
	"pglockorder/internal/plpgsql"
	"pglockorder/internal/site"
	"pglockorder/policy/lock"
)

// A write is what a statement does to one table, as its triggers see it.
type write struct {
	table    *table
	event    catalog.Events
	columns  []string // that an UPDATE sets
	old, new rowValues
	listed   bool // its rows come in the order in which the statement lists them
	unsure   bool // it may not happen, though the statement reports a row
}

// rowValues is what is known of the old or the new rows. The zero value knows nothing.
type rowValues struct {
	scan  *scan
	facts *facts
	nulls []string // the columns that an INSERT leaves NULL
}

// give makes the fields of NEW or OLD variables of a frame.
func (p *planner) give(r rowValues, f *frame, record string) {
	f.variables[record] = unknownValue
	if r.scan == nil {
		return
	}
	for _, name := range r.nulls {
		f.variables[record+"."+name] = p.keep(constant{Datum: keyvalue.Datum{Null: true}})
	}
	for c, column := range r.scan.table.Columns {
		found, at := r.facts.valuesOf(columnRef{r.scan, c})
		if found == nil || len(found.values[at]) != 1 {
			continue
		}
		value := found.values[at][0].cast(r.scan.table.types[c].Kind)
		value.perRow = value.perRow || !found.scalar
		f.variables[record+"."+column.Name] = term{kind: constantTerm, source: value}
	}
}

var operations = map[catalog.Events]string{catalog.OnInsert: "INSERT", catalog.OnUpdate: "UPDATE", catalog.OnDelete: "DELETE", catalog.OnTruncate: "TRUNCATE"}

// The moments at which triggers fire, in their order. The statement's own locks come after beforeRow for an INSERT,
// and before it otherwise, since a row is locked before its trigger sees it.
const (
	beforeStatement = catalog.Before
	beforeRow       = catalog.Before | catalog.ForEachRow
	insteadOfRow    = catalog.InsteadOf | catalog.ForEachRow
	afterRow        = catalog.ForEachRow
	afterStatement  = catalog.Events(0)
)

func (w *write) fires(trigger *catalog.Trigger, moment catalog.Events) bool {
	if trigger.Events&w.event == 0 || trigger.Events&(beforeRow|insteadOfRow) != moment {
		return false
	}
	isSet := func(column string) bool { return slices.Contains(w.columns, column) }
	return w.event != catalog.OnUpdate || len(trigger.Columns) == 0 || slices.ContainsFunc(trigger.Columns, isSet)
}

// first returns the first trigger that a write fires at some moment, or nil.
func (w *write) first(moment catalog.Events) *catalog.Trigger {
	for i := range w.table.Triggers {
		if w.fires(&w.table.Triggers[i], moment) {
			return &w.table.Triggers[i]
		}
	}
	return nil
}

// fire plans the triggers of a write at some moments.
func (p *planner) fire(w write, moments ...catalog.Events) {
	for _, moment := range moments {
		for i := range w.table.Triggers {
			if trigger := &w.table.Triggers[i]; w.fires(trigger, moment) {
				p.runTrigger(&w, trigger, moment)
			}
		}
	}
}

func (p *planner) runTrigger(w *write, trigger *catalog.Trigger, moment catalog.Events) {
	byRow := moment&catalog.ForEachRow != 0
	f := p.enter()
	f.site.Trigger = trigger.Name
	f.site.May = f.site.May || w.unsure || byRow && p.frame != nil // the client is not told whether a body's statement matched a row
	if trigger.Conditional {
		f.doubt()
	}
	f.firing.byRow = f.firing.byRow || byRow && p.frame == nil
	f.firing.byOrigin = f.firing.byOrigin || !trigger.Always
	f.firing.deferrable = f.firing.deferrable || trigger.Deferrable
	f.firing.deferred = f.firing.deferred || trigger.Deferred
	f.firing.rowsListed = w.listed || f.firing.rowsListed
	f.statics = map[string]string{
		"tg_op":    operations[w.event&trigger.Events],
		"tg_name":  trigger.Name,
		"tg_when":  map[catalog.Events]string{catalog.Before: "BEFORE", catalog.InsteadOf: "INSTEAD OF", 0: "AFTER"}[moment&^catalog.ForEachRow],
		"tg_level": map[bool]string{true: "ROW", false: "STATEMENT"}[byRow],
	}
	if f.statics["tg_op"] == "" {
		delete(f.statics, "tg_op") // a MERGE into a view
	}
	if w.table.Kind != catalog.PartitionedTable {
		f.statics["tg_table_name"] = w.table.Name
		f.statics["tg_table_schema"] = w.table.Schema
	}
	if byRow {
		p.give(w.old, f, "old")
		p.give(w.new, f, "new")
	}
	path := p.path
	p.path = path.withTemporary(trigger.Transitions...)
	p.runNamed(f, trigger.Function)
	p.path = path
	if moment == beforeRow && f.body != nil {
		w.forgetWritten(f.body)
	}
}

// forgetWritten drops what is known of the new rows, for later triggers, if this one may change a column.
func (w *write) forgetWritten(body *plpgsql.Body) {
	if w.new.scan == nil {
		return
	}
	isWritten := func(column string) bool { return body.Writes["new"] > 0 || body.Writes["new."+column] > 0 }
	w.new.nulls = slices.DeleteFunc(slices.Clone(w.new.nulls), isWritten)
	for c, column := range w.new.scan.table.Columns {
		found, at := w.new.facts.valuesOf(columnRef{w.new.scan, c})
		if found != nil && isWritten(column.Name) && w.event == catalog.OnInsert {
			found.values[at] = slices.Repeat([]source{computed}, len(found.values[at]))
		}
	}
}

// strengthen follows the server in taking FOR UPDATE under a BEFORE UPDATE row trigger, if a unique column is set at all:
// the trigger could change it.
func (w *write) strengthen(t *target) {
	trigger := w.first(beforeRow)
	isSet := func(c int) bool { return slices.Contains(w.columns, w.table.Columns[c].Name) }
	setsKey := func(k *key) bool { return k.lock.Unique && slices.ContainsFunc(k.columns, isSet) }
	if trigger != nil && !trigger.Conditional && t.Mode < lock.ForUpdate && slices.ContainsFunc(w.table.keys, setsKey) {
		t.strengthenedBy = &site.Site{Trigger: trigger.Name, Strengthens: true}
	}
}

// policyEvents says which events each pg_policy.polcmd is for. Every statement is taken to read.
var policyEvents = map[string]catalog.Events{"a": catalog.OnInsert, "w": catalog.OnUpdate, "d": catalog.OnDelete}

// applyPolicies plans what a table's row security reads and calls. The event is 0 for a read.
// Whether it applies to the role is not known.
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
