package prove

import (
	"context"
	"errors"
	"slices"
	"time"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
)

// cycleTime bounds the time that is spent on one cycle, and on its fix.
const cycleTime = 20 * time.Second

// A crossing is one cycle of a finding, with what its trials have shown.
type crossing struct {
	*docket
	finding *predict.Finding
	index   int // among the finding's cycles
	sides   []*side

	spent    time.Duration
	queuedOn string
	proof    *proof
}

// A docket is what all the crossings of a report share.
type docket struct {
	locks      map[tableLock]bool
	allChanges []event.Change // those of all the errors
	keepsSQL   bool
}

// A tableLock says that a statement locks a table, or rows of it.
type tableLock struct {
	statement event.Fingerprint
	table     string
}

type proof struct {
	meeting       store.Meeting
	transcript    []string
	verdict       verdict
	script, fixed string
}

// An attempt is a cast to be tried in the state in which one of its takes began.
type attempt struct {
	crossing *crossing
	cast     cast
	first    int // the index of that take
}

func (a attempt) take() *take { return a.cast.takes[a.first] }

// isWorthMaking is false once the cycle is proved, unless these takes may prove it as they were recorded.
func (a attempt) isWorthMaking() bool {
	c := a.crossing
	mayMeetAsRecorded := a.cast.shared == len(a.cast.takes)
	return c.spent < cycleTime && (c.proof == nil || c.proof.meeting != store.AsRecorded && mayMeetAsRecorded)
}

// make tries the ways of meeting in turn. An error of the server's, or the end of the cycle's time, only ends the attempt.
func (a attempt) make(ctx context.Context, b *rebuild, database string) error {
	c, began := a.crossing, time.Now()
	limited, cancel := context.WithTimeout(ctx, cycleTime-c.spent)
	defer cancel()
	err := a.tryMeetings(limited, b, database)
	c.spent += time.Since(began)
	if sqlState(err) != "" || errors.Is(limited.Err(), context.DeadlineExceeded) {
		b.disconnect()
		return ctx.Err()
	}
	return err
}

func (a attempt) tryMeetings(ctx context.Context, b *rebuild, database string) error {
	c := a.crossing
	var cycle []party
	for _, t := range slices.Concat(a.cast.takes[a.first:], a.cast.takes[:a.first]) {
		p, err := b.partyOf(ctx, t)
		if err != nil || len(p.lines) == 0 {
			return err
		}
		cycle = append(cycle, p)
	}
	wasProved := c.proof != nil
	proved, err := c.prove(ctx, b.stage, [][]party{cycle}, store.AsRecorded, database)
	if proved || wasProved || err != nil || c.finding.Evidence == predict.Possible {
		return err
	}
	first, err := b.reachOf(ctx, cycle, 0)
	if err != nil {
		return err
	}
	a.take().lacksLock = first.lacksLock
	aligned, err := b.align(ctx, cycle, first)
	if err != nil {
		return err
	}
	if proved, err := c.prove(ctx, b.stage, aligned, store.Aligned, database); proved || err != nil {
		return err
	}
	return c.proveByPlanting(ctx, b.stage, cycle, b.schema.gapsOf(cycle, first), database)
}

func (c *crossing) proveByPlanting(ctx context.Context, st *stage, cycle []party, gaps []gap, database string) error {
	if len(gaps) == 0 {
		return nil
	}
	return st.try(ctx, true, func(st *stage) error {
		for _, g := range gaps {
			if err := st.plant(ctx, g); err != nil {
				return err
			}
		}
		first, err := st.reachOf(ctx, cycle, 0)
		if err != nil {
			return err
		}
		aligned, err := st.align(ctx, cycle, first)
		if err == nil {
			_, err = c.prove(ctx, st, append(aligned, cycle), store.Planted, database)
		}
		return err
	})
}

// prove tries each set of parties until one deadlocks, and then tries the fix on that one.
func (c *crossing) prove(ctx context.Context, st *stage, choices [][]party, how store.Meeting, database string) (proved bool, err error) {
	for _, cycle := range choices {
		met, err := c.meet(ctx, st, cycle)
		if err != nil {
			return false, err
		}
		if met == nil {
			continue
		}
		c.proof = &proof{meeting: how, transcript: transcript(met)}
		c.proof.verdict, err = c.verify(ctx, st, met)
		if c.keepsSQL {
			c.proof.script = script("Deadlock "+c.finding.ID+": "+c.finding.Summary, database, st.setup, met.parties, met.moves)
		}
		if v := c.proof.verdict; c.keepsSQL && v.holds {
			c.proof.fixed = script("The transactions of deadlock "+c.finding.ID+", with its fix", database, st.setup, v.parties, v.moves)
		}
		return true, err
	}
	return false, nil
}

// isRefuted reports whether, on some side, every recorded transaction was seen to do without one of the cycle's locks.
func (c *crossing) isRefuted() bool {
	return slices.ContainsFunc(c.sides, func(s *side) bool {
		return s.seen > 0 && s.seen == len(s.takes) && !slices.ContainsFunc(s.takes, func(t *take) bool { return !t.lacksLock || !t.hasOneRole })
	})
}
