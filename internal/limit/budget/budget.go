// Package budget bounds the memory that all connections together spend on buffered messages and remembered statements.
package budget

import "sync/atomic"

const (
	// Total is the budget of a process.
	Total = 256 << 20
	// Allowance is what each connection may hold outside the budget, so that ordinary traffic is still analysed
	// when a few connections have used it up.
	Allowance = 128 << 10
)

// A Budget is the memory in use. The zero value has all of Total free.
type Budget struct{ used atomic.Int64 }

// Used is the number of bytes counted.
func (b *Budget) Used() int64 { return b.used.Load() }

// Add counts bytes that belong to no one connection, or with a negative number stops counting them.
func (b *Budget) Add(bytes int) { b.used.Add(int64(bytes)) }

// HasRoomFor reports whether so many more bytes fit.
func (b *Budget) HasRoomFor(bytes int) bool { return b.Used()+int64(bytes) <= Total }

// IsAmple reports whether less than a quarter of the budget is in use, so that callers can skip accounting for small
// requests.
func (b *Budget) IsAmple() bool { return b.Used() < Total/4 }

// An Account is one connection's share of a budget. It is not safe for concurrent use.
type Account struct {
	Budget  *Budget
	counted int
}

// Set says how many bytes the connection now holds.
func (a *Account) Set(bytes int) {
	counted := max(0, bytes-Allowance)
	if counted != a.counted {
		a.Budget.Add(counted - a.counted)
		a.counted = counted
	}
}

// Affords reports whether the connection may hold so many bytes in all.
func (a *Account) Affords(bytes int) bool {
	return bytes <= Allowance || a.Budget.HasRoomFor(bytes-Allowance-a.counted)
}
