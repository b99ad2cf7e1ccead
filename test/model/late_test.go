package model

import (
	"fmt"
	"testing"

	"pglockorder/config"
	"pglockorder/internal/testbed"
)

func TestStatementsThatCameBeforeTheCatalogAreExplained(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	var gate testbed.Gate
	open := gate.Close()
	defer open()
	p := db.Proxy(t, "", gate.Hook, func(cfg *config.Config) { cfg.Checking = false })
	a, b := p.Connect(t, "deadlock_timeout=1h"), p.Connect(t, "deadlock_timeout=1ms")
	a.Must("BEGIN")
	a.Must("UPDATE seats SET n = 1 WHERE id = $1 /* first of a */", "1")
	b.Must("BEGIN; UPDATE seats SET n = 1 WHERE id = 2 /* first of b */")
	if n := p.Metric(`pglockorder_statements_total{analysis="none"`); n != 2 {
		t.Fatalf("%v statements came before the catalog", n)
	}

	open()
	third := p.Connect(t)
	testbed.Eventually(t, "the catalog has caught up", func() bool {
		before := p.Metric(`pglockorder_statements_total{analysis="full"`)
		third.Must(inlined("seats#3"))
		return p.Metric(`pglockorder_statements_total{analysis="full"`) > before
	})
	survivor := a.Start(inlined("seats#2"))
	db.AwaitBlocked(a)
	detail := b.Fails("40P01", inlined("seats#1")).Detail
	survivor.Must()
	testbed.Contains(t, detail, "holds  seats(id=1)  since statement 1", "holds  seats(id=2)  since statement 1", "first of a", "first of b")
	testbed.Lacks(t, detail, "a guess", "unseen")
}

// The survivor's Parse is answered as soon as the victim has failed, and often before the victim's error is read.
func TestAPartyThatOnlyPreparedItsStatementIsExplained(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	p := db.Proxy(t, "")
	migration, reader := p.Connect(t, "deadlock_timeout=1ms"), p.Connect(t, "deadlock_timeout=1h")
	for i := range 20 {
		migration.Must("BEGIN; LOCK users")
		sql := fmt.Sprintf("SELECT FROM seats, users /* round %d */", i)
		prepared := make(chan error)
		go func() {
			_, err := reader.Prepare(t.Context(), "", sql, nil)
			prepared <- err
		}()
		db.AwaitBlocked(reader)
		detail := migration.Fails("40P01", "LOCK seats").Detail
		migration.Must("ROLLBACK")
		testbed.Must(t, <-prepared)
		testbed.Contains(t, detail, "holds  seats (ACCESS SHARE)  since statement 1", sql)
	}
}

func TestADeadlockWithoutTheCatalogBlamesNoTrigger(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	var gate testbed.Gate
	open := gate.Close()
	defer open()
	p := db.Proxy(t, "", gate.Hook, func(cfg *config.Config) { cfg.Checking = false })
	a, b := p.Connect(t, "deadlock_timeout=1h"), p.Connect(t, "deadlock_timeout=1ms")
	a.Must("BEGIN; " + inlined("seats#1"))
	b.Must("BEGIN; " + inlined("seats#2"))
	survivor := a.Start(inlined("seats#2"))
	db.AwaitBlocked(a)
	hint := b.Fails("40P01", inlined("seats#1")).Hint
	survivor.Must()
	testbed.Contains(t, hint, "could not read the definitions", "doctor")
	testbed.Lacks(t, hint, "trigger")
}
