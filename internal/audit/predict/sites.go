package predict

import (
	"slices"
	"strings"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/fix"
)

// RemedyWith joins one remedy of each of a finding's cycles. Each choice is an index into that cycle's Remedies.
func (r *Report) RemedyWith(f *Finding, choices []int) event.Remedy {
	whole := f.Remedies[0][choices[0]]
	all := fix.Sites(f.ChangesWith(choices))
	whole.Changes = slices.DeleteFunc(slices.Clone(all), func(c event.Change) bool { return r.isTakenEarlier(c, all) })
	for i, remedies := range f.Remedies {
		if len(remedies) > 0 {
			whole.Adds = store.Union(whole.Adds, remedies[choices[i]].Adds, maxSites)
			whole.Removes = store.Union(whole.Removes, remedies[choices[i]].Removes, maxSites)
		}
	}
	return whole
}

// ChangesWith returns the changes of one remedy of each cycle, with a recipe for each statement that they serve.
func (f *Finding) ChangesWith(choices []int) (changes []event.Change) {
	for i, remedies := range f.Remedies {
		if len(remedies) > 0 && len(changes) < maxSites {
			changes = fix.Union(changes, remedies[choices[i]].Changes)
		}
	}
	return changes
}

// isTakenEarlier reports whether, in every transaction that has a change's statement, another change has already taken its lock.
func (r *Report) isTakenEarlier(c event.Change, all []event.Change) bool {
	if c.Action != event.RunBefore {
		return false
	}
	isLonger := func(other event.Change) bool {
		return other.Statement == c.Statement && other.SQL != c.SQL && strings.Contains(other.SQL, c.SQL)
	}
	if slices.ContainsFunc(all, isLonger) {
		return true
	}
	isSite := func(statement string) bool {
		return slices.ContainsFunc(all, func(other event.Change) bool { return other.SQL == c.SQL && other.Statement == statement })
	}
	transactions := r.transactionsWith(c.Statement)
	lacksIt := func(statements []string) bool {
		return !slices.ContainsFunc(statements[:slices.Index(statements, c.Statement)], isSite)
	}
	return len(transactions) > 0 && !slices.ContainsFunc(transactions, lacksIt)
}

// transactionsWith returns the statements of each kind of transaction that has one statement.
func (r *Report) transactionsWith(statement string) [][]string {
	if r.byStatement == nil {
		r.byStatement = map[string][][]string{}
		for _, outline := range r.State.Outlines {
			var statements []string
			for _, step := range outline.Steps {
				text, _ := store.CutBody(r.State.Text(step.Statement))
				statements = store.Union(statements, []string{text}, store.MaxOutline)
			}
			for _, text := range statements {
				r.byStatement[text] = append(r.byStatement[text], statements)
			}
		}
	}
	return r.byStatement[statement]
}
