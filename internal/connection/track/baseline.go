package track

import (
	"slices"

	"pglockorder/internal/event"
	"pglockorder/policy"
	"pglockorder/policy/lock"
)

// stepsOf lists the steps ("held this, then asked for that") that the baseline must accept for a violation not to be
// rejected. A violation names only one held lock. But a table_order violation is out of order with every held table that
// comes later in the configured order, so each of those adds a step.
func stepsOf(found *policy.Breach, shortForm string, in *scope) []event.Step {
	wants := event.ClaimOf(found.Claim)
	held := wants
	if found.Held.Exists() {
		held = event.ClaimOf(found.Held.Claim)
	}
	steps := []event.Step{event.NewStep(shortForm, wants, held)}
	if found.Rule != policy.TableOrder {
		return steps
	}
	for c := range in.recorder.Held {
		step := event.NewStep(shortForm, wants, event.ClaimOf(&c))
		if c.Ordered() && !c.Via.InBody() && found.Claim.Table.Before(c.Table) && !slices.Contains(steps, step) {
			steps = append(steps, step)
		}
	}
	return steps
}

// spare downgrades a violation to a log entry if the baseline accepts all its steps. A step may be accepted only behind a
// gate, a table that transactions lock first so that they cannot overlap. The transaction must then hold a lock in that
// table.
func (t *Tracker) spare(found *policy.Breach, steps []event.Step, in *scope) {
	for _, step := range steps {
		gate, accepted := t.Rules.Accepted[step]
		if !accepted || gate != "" && !in.holdsIn(gate) {
			return
		}
	}
	found.Spare()
}

func (s *scope) holdsIn(table string) bool {
	for c := range s.recorder.Held {
		if c.Table.Name == table && c.Origin != lock.Read {
			return true
		}
	}
	return false
}
