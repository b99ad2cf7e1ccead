package session

import (
	"sync/atomic"
	"time"

	"pglockorder/config"
	"pglockorder/internal/audit/record"
	"pglockorder/internal/connection/ddl"
	"pglockorder/internal/connection/track"
	"pglockorder/internal/event"
	"pglockorder/internal/limit/budget"
	"pglockorder/internal/limit/panics"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/planner"
	"pglockorder/internal/telemetry"
	"pglockorder/internal/waits/explain"
	"pglockorder/internal/waits/monitor"
)

// Shared is what all the sessions of a proxy have in common.
type Shared struct {
	Config    atomic.Pointer[config.Config]
	Draining  atomic.Bool // each connection is to end as soon as it is idle
	Reporter  *telemetry.Reporter
	Auditor   *record.Auditor
	Plans     *planner.Cache
	Container panics.Container
	Budget    budget.Budget
	// Accepted holds the steps that the baseline accepts; see track.Rules.Accepted. Store it before storing the Config that
	// names the baseline, since sessions reread it when Config changes.
	Accepted atomic.Pointer[map[event.Step]string]

	sources sources
}

// A Host is the proxy, as one session sees it. The session holds its mutex during none of these calls.
type Host interface {
	// Started comes first and Left last. Admitted comes between them, unless the login fails.
	Started(*Session)
	Admitted(s *Session, client event.Client, key []byte)
	Left(*Session)

	// Database returns the catalog of the client's database, and keeps it fresh until Left.
	Database(event.Client) SchemaSource
	// MakeWay keeps the proxy's own connections out of some databases, which may be about to change, until done. It blocks.
	MakeWay(databases []string) (done func())
	// Explain works out the locks in a deadlock whose victim is this client, and logs and counts the deadlock. It blocks.
	// The poll is the last one in which the client was waiting, or nil.
	Explain(*explain.ObservedCycle, *monitor.Poll) (*event.Deadlock, []explain.Bulk)

	ddl.ServerView
}

// An observer passes on what the tracker notices.
type observer struct {
	session *Session
	source  record.Feed
}

var _ track.Observer = (*observer)(nil)

func (o *observer) Violation(v *event.Violation) {
	o.session.shared.Reporter.Violation(v)
	o.session.shared.Auditor.Violation(v)
}

func (o *observer) Finished(txn record.EndedTransaction) { o.source.Finish(txn) }

func (o *observer) Wrapper() { o.session.shared.Auditor.Wrapper() }

func (o *observer) Idle(held event.ShownLock, limit time.Duration) {
	o.session.shared.Auditor.Idle(o.session.tracker.Client, held, limit)
}

func (o *observer) CatalogChanged(changes *catalog.Changes) {
	o.session.planner.database.Schema().Catalog.Doubt(changes)
}
