package lock

import "slices"

// A Mark is a point that a ledger can be rewound to.
type Mark struct {
	claims, entries, values, filters int
	serial                           uint32 // of the last statement before it
}

// Locks is the number of locks recorded before the mark.
func (m Mark) Locks() int { return m.entries }

// Mark returns the present point, as SAVEPOINT does.
func (l *Ledger) Mark() Mark {
	return Mark{claims: len(l.claims), entries: len(l.entries), values: len(l.values), filters: len(l.filters), serial: l.serial}
}

// Rewind forgets the statements opened since m, as ROLLBACK TO does.
//
// In a pipeline, a SAVEPOINT is sent before the rows of the SELECT ahead of it arrive. Those rows are then
// recorded after the mark, but the server keeps their locks, so they are kept here too.
func (l *Ledger) Rewind(m Mark) {
	if m.entries > len(l.entries) || m.claims > len(l.claims) {
		return
	}
	kept := len(l.statements)
	for kept > 0 && int32(l.statements[kept-1].serial-m.serial) > 0 {
		kept--
	}
	late := l.learnedSince(m, kept)
	l.truncate(m, kept)
	for _, row := range late {
		l.relearn(row)
	}
}

// A lateRow is a row that a result named after later statements had been sent.
type lateRow struct {
	claim int32
	alias *claimRecord // its claim, if that too was made after the mark
	value RowKey
}

func (l *Ledger) learnedSince(m Mark, statements int) (late []lateRow) {
	for i := m.entries; i < len(l.entries); i++ {
		e := &l.entries[i]
		if !e.learned || int(l.claims[e.claim].statement) >= statements {
			continue
		}
		row := lateRow{claim: e.claim, value: slices.Clone(l.values[e.start:e.end])}
		if int(e.claim) >= m.claims {
			row.alias = new(l.claims[e.claim])
		}
		late = append(late, row)
	}
	return late
}

func (l *Ledger) relearn(row lateRow) {
	if row.alias != nil {
		row.claim = l.aliasOf(row.alias, row.alias.Key)
	}
	l.pushLearned(row.claim, row.value)
}

// truncate drops everything recorded after a mark, and keeps only the given number of statements.
func (l *Ledger) truncate(m Mark, statements int) {
	l.dropMaxima(int32(m.entries))
	for i := int32(len(l.entries)) - 1; int(i) >= m.entries; i-- {
		l.unlink(i)
	}
	searches, _ := slices.BinarySearch(l.searches, int32(m.entries))
	l.searches = l.searches[:searches]
	if statements < len(l.statements) {
		l.text = l.text[:l.statements[statements].textStart]
		l.statements = l.statements[:statements]
	}
	l.claims = l.claims[:m.claims]
	l.entries = l.entries[:m.entries]
	l.values = l.values[:m.values]
	l.filters = l.filters[:m.filters]
}
