package prove

import (
	"context"
	"fmt"
	"io"
	"slices"
	"time"

	"pglockorder/internal/audit/tape"
)

// progressEvery is how often a pass says how far it has come.
const progressEvery = 5 * time.Second

// A pass replays each database once, and makes every attempt when it comes to its state.
type pass struct {
	*Recording
	attempts   []attempt // those that are left
	keepsSetup bool

	progress io.Writer
	total    int
	lastSaid time.Time
}

func (p *pass) run(ctx context.Context) error {
	p.total = len(p.attempts)
	for len(p.attempts) > 0 {
		database := p.attempts[0].take().database
		if err := p.replay(ctx, database); ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			p.note(fmt.Sprintf("the replay of database %s failed, so the rest of it is not proved: %v", p.originals[database].name, err))
		}
		p.attempts = slices.DeleteFunc(p.attempts, func(a attempt) bool { return a.take().database == database })
	}
	return nil
}

func (p *pass) replay(ctx context.Context, database int) error {
	isNeeded := func() bool {
		for len(p.attempts) > 0 && !p.attempts[0].isWorthMaking() {
			p.attempts = p.attempts[1:]
		}
		return len(p.attempts) > 0 && p.attempts[0].take().database == database
	}
	if !isNeeded() {
		return nil
	}
	b, err := newRebuild(ctx, p.workshop, p.originals[database].copy, p.keepsSetup)
	defer b.disconnect()
	if err != nil {
		return err
	}
	playErr := p.tape.Play(func(number int, run *tape.Run) bool {
		for err == nil && isNeeded() && p.attempts[0].take().run == number {
			err = b.at(ctx, p.attempts[0].take(), func(b *rebuild) error { return p.attemptAll(ctx, b) })
		}
		if err == nil && run.Database == database && isNeeded() {
			p.sayProgress()
			err = b.play(ctx, run)
		}
		return err == nil && isNeeded()
	})
	if err != nil {
		return err
	}
	return playErr
}

// attemptAll makes the attempts that begin at the same point as the next one.
func (p *pass) attemptAll(ctx context.Context, b *rebuild) error {
	here := p.attempts[0].take().point
	for len(p.attempts) > 0 && p.attempts[0].take().point == here {
		p.sayProgress()
		a := p.attempts[0]
		p.attempts = p.attempts[1:]
		if !a.isWorthMaking() {
			continue
		}
		if err := a.make(ctx, b, p.originals[here.database].name); err != nil {
			return err
		}
	}
	return nil
}

func (p *pass) sayProgress() {
	if time.Since(p.lastSaid) >= progressEvery {
		p.lastSaid = time.Now()
		fmt.Fprintf(p.progress, "pglockorder check: proving, %d of %d attempts done.\n", p.total-len(p.attempts), p.total)
	}
}
