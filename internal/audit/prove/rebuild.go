package prove

import (
	"context"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"pglockorder/internal/audit/scratch"
	"pglockorder/internal/audit/tape"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/rewrite"
)

// A rebuild replays one database's runs on its copy, one after another.
type rebuild struct {
	*stage
	types   *pgtype.Map
	renames renames
	// keepsSetup is set if scripts are to be written.
	keepsSetup     bool
	setupSettings  []string // those that the set-up's session has
	sequencesMoved bool     // by a transaction that the set-up leaves out
	schemaChanged  bool
}

func newRebuild(ctx context.Context, workshop *scratch.Workshop, database string, keepsSetup bool) (*rebuild, error) {
	st := &stage{workshop: workshop, database: database, conns: map[int]*pgconn.PgConn{}}
	conn, _, err := st.conn(ctx, firstPartyKey)
	if err == nil {
		err = scratch.Isolate(ctx, conn)
	}
	if err == nil {
		err = st.noteSequences(ctx)
	}
	st.setup = nil
	return &rebuild{stage: st, types: pgtype.NewMap(), renames: renames{}, keepsSetup: keepsSetup, schemaChanged: true}, err
}

// play replays a run. A statement that fails is passed over, as the suite's own may have failed too.
func (b *rebuild) play(ctx context.Context, run *tape.Run) error {
	if run.Closes {
		scratch.Disconnect(b.conns[run.Session])
		delete(b.conns, run.Session)
		return nil
	}
	if err := b.catchUp(ctx, false); err != nil {
		return err
	}
	statements := run.Statements
	if !slices.ContainsFunc(statements, changesSchema) {
		statements = slices.DeleteFunc(slices.Clone(statements), func(s tape.Sent) bool { return b.schema.isPlainRead(s.SQL) })
	}
	if !slices.ContainsFunc(statements, func(s tape.Sent) bool { return !(lexer.Command{Verb: s.Verb}).Controls() }) {
		return nil
	}
	isUndone := statements[len(statements)-1].Verb == lexer.Rollback
	if err := b.catchUp(ctx, b.keepsSetup && b.sequencesMoved && !isUndone); err != nil {
		return err
	}
	conn, isNew, err := b.conn(ctx, run.Session)
	if err != nil {
		return err
	}
	if isNew {
		applySettings(ctx, conn, run.Settings)
	}
	done, isWhole := b.sendAll(ctx, conn, statements)
	b.sequencesMoved = b.sequencesMoved || isUndone || !isWhole
	if b.keepsSetup && !isUndone {
		b.addToSetup(run.Settings, done)
	}
	return ctx.Err()
}

// sendAll sends some statements, and returns those that took effect, spelled for a script. It reports whether all did.
func (b *rebuild) sendAll(ctx context.Context, conn *pgconn.PgConn, statements []tape.Sent) (done []string, isWhole bool) {
	isWhole = true
	committed := 0
	for _, sent := range statements {
		sent, err := spell(ctx, conn, b.types, sent)
		sent.SQL = b.renames.apply(b.schema, sent.SQL)
		var result *pgconn.Result
		if err == nil {
			result, err = send(ctx, conn, sent)
		}
		if err == nil {
			b.renames.learn(b.schema, sent, result)
			b.schemaChanged = b.schemaChanged || changesSchema(sent)
			done = append(done, scriptLine(sent))
		}
		isWhole = isWhole && err == nil
		if conn.TxStatus() == 'I' {
			if err != nil || result.CommandTag.String() == "ROLLBACK" {
				done = done[:committed]
			}
			committed = len(done)
		}
	}
	return done[:committed], isWhole
}

func changesSchema(sent tape.Sent) bool {
	var scanned lexer.Statement
	scanned.ScanFirst([]byte(sent.SQL), lexer.Dialect{})
	return scanned.DDL().Changes
}

func (b *rebuild) addToSetup(settings, statements []string) {
	if !slices.Equal(settings, b.setupSettings) && len(statements) > 0 {
		b.setup = append(b.setup, "RESET ALL;", "RESET ROLE;", "DEALLOCATE ALL;")
		for _, sql := range settings {
			b.setup = append(b.setup, rewrite.Terminated(sql))
		}
		b.setupSettings = settings
	}
	b.setup = append(b.setup, statements...)
}

// catchUp reads the schema again if it has changed, and the sequences if asked to.
func (b *rebuild) catchUp(ctx context.Context, withSequences bool) error {
	if b.schemaChanged {
		b.schemaChanged = false
		if err := b.readSchema(ctx); err != nil {
			return err
		}
	}
	if !withSequences {
		return nil
	}
	b.sequencesMoved = false
	return b.noteSequences(ctx)
}

// at lends the state in which a take began to some work. The replay must have come to the take's run.
func (b *rebuild) at(ctx context.Context, t *take, work func(*rebuild) error) error {
	if err := b.catchUp(ctx, true); err != nil {
		return err
	}
	hasEffect := func(s tape.Sent) bool { return s.Verb == lexer.Ordinary && !b.schema.isPlainRead(s.SQL) }
	if !slices.ContainsFunc(t.before, hasEffect) {
		return work(b)
	}
	inner := *b
	inner.renames = maps.Clone(b.renames)
	var err error
	if inner.stage, err = b.copy(ctx); err != nil {
		return err
	}
	defer inner.drop(ctx)
	wrapper := &tape.Run{Session: 1, Settings: t.settings, Statements: slices.Concat(t.before, tape.Split("COMMIT"))}
	if err := inner.play(ctx, wrapper); err != nil {
		return err
	}
	if err := inner.catchUp(ctx, true); err != nil {
		return err
	}
	return work(&inner)
}
