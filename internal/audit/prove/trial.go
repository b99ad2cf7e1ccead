package prove

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/audit/tape"
)

const (
	deadlockDetected = "40P01"
	// pollEvery is how often a trial asks whether a statement that has not finished is waiting for a lock.
	pollEvery = 2 * time.Millisecond
	// toTheEnd, as a phase's limit, lets a party send all that it has.
	toTheEnd = math.MaxInt
)

// A phase lets one party send its lines, up to an index, or until one of them waits. After the last phase all go on.
type phase struct{ party, upTo int }

// An outcome is what happened in a trial.
type outcome struct {
	moves           []move
	deadlock        *pgconn.PgError
	movesToDeadlock int
	// waitedIn has, for each party, the last statement in which it waited, or the one that got the deadlock's error.
	waitedIn []tape.Sent
	errors   []error // any others
	// queuedOn names the first lock that a party waited for.
	queuedOn string
	// queuedAt is the party that waited for it, and how many of its lines it had sent.
	queuedAt phase
}

// A move is a statement that was sent in a trial.
type move struct {
	party int
	sent  tape.Sent
	waits bool
}

type player struct {
	party
	conn    *pgconn.PgConn
	next    int
	move    int // the index of the move that is in flight, or -1
	renames renames
}

type reply struct {
	player int
	result *pgconn.Result
	err    error
}

type trial struct {
	outcome
	stage   *stage
	players []*player
	replies chan reply
}

// play runs some parties against each other.
func (st *stage) play(ctx context.Context, parties []party, phases []phase) (result outcome, err error) {
	err = st.try(ctx, slices.ContainsFunc(parties, party.commits), func(st *stage) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		t := &trial{stage: st, replies: make(chan reply, len(parties))}
		t.waitedIn = make([]tape.Sent, len(parties))
		err := t.run(ctx, parties, phases)
		if err != nil {
			cancel()
			t.abandon()
		}
		result = t.outcome
		return err
	})
	return result, err
}

func (t *trial) run(ctx context.Context, parties []party, phases []phase) error {
	for i, p := range parties {
		conn, _, err := t.stage.conn(ctx, firstPartyKey-i)
		if err != nil {
			return err
		}
		applySettings(ctx, conn, p.settings)
		t.players = append(t.players, &player{party: p, conn: conn, move: -1, renames: renames{}})
	}
	for _, step := range phases {
		if err := t.advance(ctx, step); err != nil {
			return err
		}
	}
	for {
		var err error
		if free := slices.IndexFunc(t.players, func(p *player) bool { return p.move < 0 && p.next < len(p.lines) }); free >= 0 {
			err = t.advance(ctx, phase{free, toTheEnd})
		} else if len(t.inFlight()) == 0 {
			return nil
		} else {
			t.receive(<-t.replies) // all that are left wait for each other, until the server's deadlock_timeout
			err = t.settle(ctx)
		}
		if err != nil {
			return err
		}
	}
}

func (t *trial) advance(ctx context.Context, step phase) error {
	for p := t.players[step.party]; p.move < 0 && p.next < min(step.upTo, len(p.lines)); {
		sent := p.lines[p.next]
		sent.SQL = p.renames.apply(t.stage.schema, sent.SQL)
		p.next++
		p.move = len(t.moves)
		t.moves = append(t.moves, move{party: step.party, sent: sent})
		go func() {
			result, err := send(ctx, p.conn, sent)
			t.replies <- reply{step.party, result, err}
		}()
		if err := t.settle(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (t *trial) inFlight() (pids []string) {
	for _, p := range t.players {
		if p.move >= 0 {
			pids = append(pids, strconv.Itoa(int(p.conn.PID())))
		}
	}
	return pids
}

// settle returns once every statement that is in flight is waiting for a lock.
func (t *trial) settle(ctx context.Context) error {
	for pause := pollEvery / 4; len(t.inFlight()) > 0; pause = pollEvery {
		select {
		case r := <-t.replies:
			t.receive(r)
			continue
		case <-time.After(pause):
		}
		running, err := t.stage.ask(ctx, "SELECT FROM unnest($1::int[]) pid WHERE pg_blocking_pids(pid) = '{}'", "{"+strings.Join(t.inFlight(), ",")+"}")
		if err != nil {
			return err
		}
		if len(running) == 0 && len(t.replies) == 0 {
			return t.noteWaits(ctx)
		}
	}
	return ctx.Err()
}

func (t *trial) noteWaits(ctx context.Context) error {
	for i, p := range t.players {
		if p.move < 0 || t.deadlock != nil {
			continue
		}
		t.moves[p.move].waits = true
		t.waitedIn[i] = t.moves[p.move].sent
		if t.queuedOn != "" {
			continue
		}
		locks, err := t.stage.ask(ctx, `SELECT CASE locktype WHEN 'tuple' THEN 'a row of ' || relation::regclass WHEN 'relation' THEN 'table ' || relation::regclass
			WHEN 'advisory' THEN 'an advisory lock' ELSE 'an entry of a unique index, or another transaction' END
			FROM pg_locks WHERE pid = $1 AND (NOT granted OR locktype = 'tuple') ORDER BY locktype <> 'tuple'`, fmt.Sprint(p.conn.PID()))
		if err != nil {
			return err
		}
		if len(locks) > 0 {
			t.queuedOn = locks[0][0]
			t.queuedAt = phase{i, p.next}
		}
	}
	return nil
}

// receive takes a statement's result. A party that gets an error gives up. After a deadlock they all send the rest of
// their lines, so that a proof has their whole transactions.
func (t *trial) receive(r reply) {
	p := t.players[r.player]
	m := &t.moves[p.move]
	p.move = -1
	switch refusal, _ := errors.AsType[*pgconn.PgError](r.err); {
	case r.err == nil:
		p.renames.learn(t.stage.schema, m.sent, r.result)
	case sqlState(r.err) == deadlockDetected && t.deadlock == nil:
		t.deadlock = refusal
		t.movesToDeadlock = len(t.moves)
		t.waitedIn[r.player] = m.sent
		m.waits = true
	case t.deadlock == nil:
		t.errors = append(t.errors, r.err)
		p.giveUp()
	}
	if p.conn.IsClosed() {
		p.next = len(p.lines)
	}
}

func (p *player) giveUp() {
	if p.next < len(p.lines) {
		p.lines = slices.Concat(p.lines[:p.next], p.ending())
	}
}

// abandon ends a trial whose context has been cancelled.
func (t *trial) abandon() {
	for range t.inFlight() {
		<-t.replies
	}
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	for _, p := range t.players {
		_, _ = t.stage.workshop.Ask(ctx, "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE pid = $1 AND datname = $2",
			fmt.Sprint(p.conn.PID()), t.stage.database)
	}
	t.stage.disconnect()
}
