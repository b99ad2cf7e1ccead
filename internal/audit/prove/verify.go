package prove

import (
	"context"
	"slices"

	"pglockorder/internal/event"
	"pglockorder/internal/sql/lexer"
)

// A verdict says which fix, if any, was seen to end a cycle's deadlock.
type verdict struct {
	holds bool
	// choice is an index into the cycle's remedies.
	choice int
	// needsOthers is set if the same transactions have another finding's deadlock too, so that its fix was made as well.
	needsOthers bool
	moves       []move
	parties     []party
}

// verify tries the finding's fix on some parties that have deadlocked, and then the cycle's other remedies, until one holds.
func (c *crossing) verify(ctx context.Context, st *stage, met *meeting) (verdict, error) {
	var remedies []event.Remedy
	if c.index < len(c.finding.Remedies) {
		remedies = c.finding.Remedies[c.index]
	}
	for choice, remedy := range remedies {
		changes := remedy.Changes
		if choice == 0 {
			changes = c.finding.ChangesWith(make([]int, len(c.finding.Remedies)))
		}
		var tried []party
		for _, needsOthers := range []bool{false, true} {
			if needsOthers {
				changes = slices.Concat(changes, c.allChanges)
			}
			mended, ok, err := st.mend(ctx, met.parties, changes)
			if err != nil {
				return verdict{}, err
			}
			if !ok || slices.EqualFunc(mended, tried, haveSameSQL) {
				break
			}
			tried = mended
			moves, err := st.interruptEverywhere(ctx, mended, met)
			if moves != nil || err != nil {
				return verdict{err == nil, choice, needsOthers, moves, mended}, err
			}
		}
	}
	return verdict{}, nil
}

// interruptEverywhere stops each party after each of its statements, and lets the others run. It returns the moves of one such
// trial, or nil if any of them has a deadlock or an error that the fix has brought.
func (st *stage) interruptEverywhere(ctx context.Context, parties []party, met *meeting) (moves []move, err error) {
	unmended, err := st.play(ctx, met.parties, nil)
	if err != nil {
		return nil, err
	}
	// After one party has committed, the other may meet its rows in a constraint, with or without the fix.
	commits := slices.ContainsFunc(parties, party.commits)
	isNew := func(err error) bool {
		isOld := slices.ContainsFunc(unmended.errors, func(old error) bool { return old.Error() == err.Error() })
		return !isOld && !isAboutLocks(sqlState(err)) && (!commits || !isClass(err, "23"))
	}
	for _, phases := range interruptions(parties, met.phases) {
		result, err := st.play(ctx, parties, phases)
		if err != nil || result.deadlock != nil || slices.ContainsFunc(result.errors, isNew) {
			return nil, err
		}
		if moves == nil {
			moves = result.moves
		}
	}
	return moves, nil
}

// interruptions lists the schedules to try a fix with. The first is like the one that deadlocked.
func interruptions(parties []party, proved []phase) (all [][]phase) {
	if parties[len(parties)-1].isPacer {
		all = append(all, proved)
		parties = parties[:len(parties)-1]
	}
	for _, s := range schedulesOf(parties) {
		all = append(all, s.phases)
	}
	for first, p := range parties {
		for sent := 1; sent <= len(p.lines); sent++ {
			if sent < len(p.lines) && p.lines[sent-1].Verb != lexer.Ordinary {
				continue
			}
			phases := []phase{{first, sent}}
			for n := 1; n < len(parties); n++ {
				phases = append(phases, phase{(first + n) % len(parties), toTheEnd})
			}
			if !slices.ContainsFunc(all, func(known []phase) bool { return slices.Equal(known, phases) }) {
				all = append(all, phases)
			}
		}
	}
	return all
}
