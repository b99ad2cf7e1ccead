package lock

// NewRows says which rows of a request are new to its transaction. A row is new unless it is held strongly enough already.
// It is valid until the ledgers or the request change.
//
// With rows 2 and 5 held, a request that lists 5, 7, 3 has two new rows: First and Highest are 7, Lowest is 3,
// and since 3 is asked for after the higher 7, Fell is 3 and After is 7.
type NewRows struct {
	// AllHeld is set if no row is new: each is held by its key, or an earlier search has locked them all.
	AllHeld bool
	// MaybeFound is set if an earlier search, whose keys were not seen, may have locked some. FoundBy is its origin.
	MaybeFound bool
	FoundBy    Origin

	// These describe the new rows, if the request names its rows. Fell is the first that is lower than one listed before it,
	// and After is the highest of those before it.
	Count                  int
	First, Lowest, Highest RowKey
	Fell, After            RowKey
	// OnFirst is what the transaction holds on First.
	OnFirst Holding

	// Upgraded is a row that the request would upgrade from a shared lock. Shared is that lock, and SharedIn the ledger that
	// has it.
	Upgraded RowKey
	Shared   Lock
	SharedIn *Ledger
}

// Assess compares a request for rows with the locks of its transaction, and the advisory locks of its session.
func (rows *NewRows) Assess(tx, session *Ledger, r *Request) {
	*rows = NewRows{}
	rows.AllHeld, rows.MaybeFound, rows.FoundBy = tx.Searched(r)
	if rows.AllHeld {
		return
	}
	for _, row := range r.Rows {
		rows.assessRow(tx, session, r, row)
	}
	rows.AllHeld = r.Named && rows.Count == 0
}

func (rows *NewRows) assessRow(tx, session *Ledger, r *Request, row RowKey) {
	holding := tx.Holding(r.Table, r.Key, row, r.Mode)
	if holding.Enough {
		return
	}
	if r.Table.IsAdvisory() {
		lasting := session.Holding(r.Table, r.Key, row, r.Mode)
		if lasting.Enough {
			return
		}
		rows.noteUpgrade(row, &lasting, session)
	}
	rows.noteUpgrade(row, &holding, tx)

	rows.Count++
	if rows.Count == 1 {
		rows.First = row
		rows.OnFirst = holding
	}
	if rows.Count == 1 || row.Before(rows.Lowest) {
		rows.Lowest = row
	}
	if !row.Before(rows.Highest) {
		rows.Highest = row
	} else if rows.Fell == nil {
		rows.Fell = row
		rows.After = rows.Highest
	}
}

// noteUpgrade records an upgrade of the row, if h shows one. The first upgrade is kept, unless its shared lock may never
// have been taken (Rewritten) and this one's was.
func (rows *NewRows) noteUpgrade(row RowKey, h *Holding, in *Ledger) {
	if !h.Shared.Exists() || h.Exclusive {
		return
	}
	if rows.Upgraded == nil || rows.Shared.Rewritten && !h.Shared.Rewritten {
		rows.Upgraded = row
		rows.Shared = h.Shared
		rows.SharedIn = in
	}
}

// IsNew reports whether the transaction does not yet hold one row of a request, under that row's key.
func IsNew(tx *Ledger, r *Request, row RowKey) bool {
	return !tx.Holding(r.Table, r.Key, row, r.Mode).Enough
}

// MayBeHeld reports whether the transaction may already hold the request's rows although the ledger lacks their keys: it may
// have inserted them, or locked them at least as strongly as mode by a search or under another key.
func MayBeHeld(tx *Ledger, r *Request, mode Mode) bool {
	if r.Table.IsAdvisory() {
		return false
	}
	inMode := *r
	inMode.Mode = mode
	_, searched, _ := tx.Searched(&inMode)
	return searched || tx.MayHoldByAnotherName(&inMode)
}
