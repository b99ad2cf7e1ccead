package planner

import (
	"fmt"
	"slices"
	"strings"

	pg "github.com/pganalyze/pg_query_go/v5"

	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/plpgsql"
	"pglockorder/policy/lock"
)

// A write is what a statement does to one table, as its triggers see it.
type write struct {
	table    *table
	event    catalog.Events
	columns  []string // the columns that an UPDATE sets
	old, new rowValues
	listed   bool // its rows come in the order in which the statement lists them
	unsure   bool // it may not happen, though the statement reports a row

	rewriters []*plpgsql.Body // bodies of the BEFORE row triggers so far, which may change NEW; nil if unread
	skipped   bool            // a BEFORE trigger always drops the row
	checked   bool            // fireBeforeChecks has been called
}

// mayChange reports whether an UPDATE may give a column a new value.
func (w *write) mayChange(column string) bool {
	isPlain := func(c catalog.Column) bool { return c.Name == column && !c.Generated }
	rewrites := func(body *plpgsql.Body) bool { return body == nil || body.ReturnsOther || writes(body, column) }
	return slices.Contains(w.columns, column) || !slices.ContainsFunc(w.table.Columns, isPlain) || slices.ContainsFunc(w.rewriters, rewrites)
}

// writes reports whether a trigger's body, which may be nil, gives a value to a column of NEW.
func writes(body *plpgsql.Body, column string) bool {
	return body != nil && (body.Writes["new"] > 0 || body.Writes["new."+column] > 0)
}

// rowValues is what is known of the old or the new rows. The zero value knows nothing.
type rowValues struct {
	scan  *scan
	facts *facts
}

// give adds the known fields of NEW or OLD to a frame's variables; record is "new" or "old".
func (p *planner) give(r rowValues, f *frame, record string) {
	f.variables[record] = unknownValue
	if r.scan == nil {
		return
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
	if moment == afterRow && (w.skipped || w.checked && precedesChecks(trigger)) {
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
func (p *planner) fire(w *write, moments ...catalog.Events) {
	for _, moment := range moments {
		for i := range w.table.Triggers {
			if trigger := &w.table.Triggers[i]; w.fires(trigger, moment) {
				p.runTrigger(w, trigger, moment)
			}
		}
	}
}

// precedesChecks reports whether an AFTER trigger fires before the foreign key checks. Those are triggers too, named
// RI_ConstraintTrigger_..., and PostgreSQL fires triggers in name order.
func precedesChecks(trigger *catalog.Trigger) bool { return trigger.Name < "RI_ConstraintTrigger" }

// fireBeforeChecks plans the AFTER row triggers that run before the foreign key checks. A later call of fire plans the rest.
func (p *planner) fireBeforeChecks(w *write) {
	for i := range w.table.Triggers {
		if trigger := &w.table.Triggers[i]; w.fires(trigger, afterRow) && precedesChecks(trigger) {
			p.runTrigger(w, trigger, afterRow)
		}
	}
	w.checked = true
}

func (p *planner) runTrigger(w *write, trigger *catalog.Trigger, moment catalog.Events) {
	byRow := moment&catalog.ForEachRow != 0
	f := p.enter()
	if w.event == catalog.OnUpdate && len(w.columns) > 0 {
		f.update = w
	}
	if f.update != nil && f.truthOf(p.when(trigger)) < perhaps {
		return
	}
	f.site.Trigger = trigger.Name
	f.site.May = f.site.May || w.unsure || byRow && p.frame != nil // the client is not told whether a body's statement matched a row
	if trigger.IsConditional() {
		f.doubt()
	}
	f.firing.byRow = f.firing.byRow || byRow && p.frame == nil
	f.firing.byOrigin = f.firing.byOrigin || !trigger.Always
	f.firing.deferrable = f.firing.deferrable || trigger.Deferrable
	f.firing.deferred = f.firing.deferred || trigger.Deferred
	f.firing.rowsListed = w.listed || f.firing.rowsListed
	f.statics = w.statics(trigger, moment)
	if byRow {
		p.give(w.old, f, "old")
		p.give(w.new, f, "new")
	}
	path := p.path
	p.path = path.withTemporary(trigger.Transitions...)
	p.runNamed(f, trigger.Function)
	p.path = path
	if moment != beforeRow {
		return
	}
	w.rewriters = append(w.rewriters, f.body)
	if f.body != nil {
		w.forgetWritten(f.body)
		w.skipped = w.skipped || !trigger.IsConditional() && !*f.returnsValue
	}
}

// when returns a trigger's WHEN, or nil if it has none or that could not be read.
func (p *planner) when(trigger *catalog.Trigger) *pg.Node {
	if trigger.Revision == "" {
		return nil
	}
	return parseText(p.spelled(trigger.WhenKey())).node.GetCreateTrigStmt().GetWhenClause()
}

// statics returns the values of the trigger variables that are known at planning time, such as TG_OP and TG_ARGV.
func (w *write) statics(trigger *catalog.Trigger, moment catalog.Events) map[string]string {
	statics := map[string]string{
		"tg_name":  trigger.Name,
		"tg_when":  map[catalog.Events]string{catalog.Before: "BEFORE", catalog.InsteadOf: "INSTEAD OF", 0: "AFTER"}[moment&^catalog.ForEachRow],
		"tg_level": map[catalog.Events]string{catalog.ForEachRow: "ROW", 0: "STATEMENT"}[moment&catalog.ForEachRow],
	}
	// A MERGE into a view is several operations.
	if operation, known := operations[w.event&trigger.Events]; known {
		statics["tg_op"] = operation
	}
	if w.table.Kind != catalog.PartitionedTable {
		statics["tg_table_name"] = w.table.Name
		statics["tg_table_schema"] = w.table.Schema
	}
	for i, argument := range trigger.Arguments {
		if !strings.Contains(argument, `\`) { // the catalog has escaped it
			statics[fmt.Sprintf("tg_argv[%d]", i)] = argument
		}
	}
	return statics
}

// forgetWritten drops what is known of the new rows, for later triggers, if this one may change a column.
func (w *write) forgetWritten(body *plpgsql.Body) {
	if w.new.scan == nil {
		return
	}
	isWritten := func(column string) bool { return body.ReturnsOther || writes(body, column) }
	for c, column := range w.new.scan.table.Columns {
		found, at := w.new.facts.valuesOf(columnRef{w.new.scan, c})
		if found != nil && isWritten(column.Name) && w.event == catalog.OnInsert {
			found.values[at] = slices.Repeat([]source{computed}, len(found.values[at]))
		}
	}
}

// strengthen notes when a BEFORE UPDATE row trigger raises an UPDATE's lock to FOR UPDATE. PostgreSQL locks the row before it
// runs the trigger, which could change the new values. So it takes FOR UPDATE whenever SET names a unique column, even if the
// value stays the same. It does so before it looks at the trigger's WHEN or its list of columns.
func (w *write) strengthen(t *target) {
	for _, trigger := range w.table.Triggers {
		beforeUpdate := trigger.Events&(catalog.OnUpdate|beforeRow|insteadOfRow) == catalog.OnUpdate|beforeRow
		if !beforeUpdate || t.Mode == lock.ForUpdate || !w.setsKey() {
			continue
		}
		if !trigger.OnSomePartitions {
			t.strengthenedBy = &lock.BodySite{Trigger: trigger.Name, Strengthens: true}
			return
		}
		t.MayRekey = true
	}
}

// setsKey reports whether an UPDATE names a column of a unique key.
func (w *write) setsKey() bool {
	isSet := func(c int) bool { return slices.Contains(w.columns, w.table.Columns[c].Name) }
	return slices.ContainsFunc(w.table.keys, func(k *key) bool { return k.lock.Unique && slices.ContainsFunc(k.columns, isSet) })
}
