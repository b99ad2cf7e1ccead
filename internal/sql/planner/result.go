package planner

import (
	"pglockorder/internal/sql/keys"
	"pglockorder/policy/lock"
)

// ResultFormats says which result columns are binary.
type ResultFormats struct {
	All     bool
	Columns uint64 // one bit for each of the first columns
	Listed  bool
	Unknown bool
}

// A Learned is what a result row says of one claim: the key of a row that it locked or, with no Key, that a try-lock succeeded.
type Learned struct {
	Part uint16
	Key  *lock.Key
	Row  lock.RowKey
}

// Learn reads a result row, and reports whether every key in it could be read.
func (b *Binder) Learn(p *Plan, row [][]byte, formats ResultFormats, settings keys.TextSettings) (learned []Learned, complete bool) {
	if len(row) != p.columns || formats.Unknown {
		return nil, false // the catalog is out of date, or a join merged columns
	}
	b.keys = b.keys[:0]
	b.learned = b.learned[:0]
	complete = true
	for i := range p.learners {
		l := &p.learners[i]
		if l.key == nil {
			if answer := row[l.columns[0]]; len(answer) == 1 && (answer[0] == 't' || answer[0] == 1) {
				b.learned = append(b.learned, Learned{Part: l.part})
			}
			continue
		}
		start := len(b.keys)
		if b.appendKey(l, row, formats, settings) {
			b.learned = append(b.learned, Learned{Part: l.part, Key: l.key, Row: b.keys[start:]})
		} else {
			complete = false
		}
	}
	return b.learned, complete
}

func (b *Binder) appendKey(l *learner, row [][]byte, formats ResultFormats, settings keys.TextSettings) bool {
	for i, at := range l.columns {
		if formats.Listed && at >= MaxListedFormats {
			return false
		}
		binary := formats.All || formats.Columns&(1<<at) != 0
		value := keys.Datum{Data: row[at], Null: row[at] == nil, As: l.types[i].Kind, Binary: binary}
		start := len(b.keys)
		var ok bool
		b.keys, ok = settings.Append(b.keys, l.types[i], value)
		if !ok {
			return false
		}
		if l.key.Columns[i].Descending {
			keys.Invert(b.keys[start:])
		}
	}
	return true
}

// MaxListedFormats is how many columns have a bit in ResultFormats.Columns.
const MaxListedFormats = 64
