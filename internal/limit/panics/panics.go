// Package panics confines a panic to the piece of work in which it happens, so that the proxy and its other connections
// carry on.
package panics

// Work names a kind of work, in the log and in a metric's label.
type Work string

// The kinds of work.
const (
	Catalog Work = "catalog"
	Monitor Work = "monitor"
	Audit   Work = "audit"
	Saving  Work = "saving"
	Tidying Work = "tidying"
	Admin   Work = "admin"
	Login   Work = "login"
	Closing Work = "closing"
)

// All lists the kinds of work.
var All = []Work{Catalog, Monitor, Audit, Saving, Tidying, Admin, Login, Closing}

// A Container runs work and recovers from its panics.
type Container interface {
	// Contain calls do, and reports false if that panicked. The panic has then been logged and counted.
	Contain(work Work, do func()) (finished bool)
}

// None lets a panic through, for tests and commands that have no client to protect.
var None Container = none{}

type none struct{}

func (none) Contain(_ Work, do func()) bool {
	do()
	return true
}
