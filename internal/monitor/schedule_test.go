package monitor

import (
	"testing"
	"time"
)

// lookFor takes each look as soon as the schedule allows, and returns the share of the time that they took.
func (s *schedule) lookFor(length, cost, patience time.Duration) float64 {
	start, spent := s.lookedAt, time.Duration(0)
	for s.lookedAt < start+length {
		began := s.affordable(0, patience)
		s.spend(cost, began+cost)
		spent += cost
	}
	return float64(spent) / float64(s.lookedAt-start)
}

func TestOneSlowLookDoesNotPutOffTheNext(t *testing.T) {
	var s schedule
	s.spend(300*time.Millisecond, 300*time.Millisecond)
	if pause := s.affordable(0, slowest) - s.lookedAt; pause > slowest {
		t.Errorf("the first slow look is followed by a pause of %s", pause)
	}
	// A time of costly looks is forgotten.
	s.lookFor(time.Hour, time.Second, slowest)
	s.lookFor(time.Minute, time.Millisecond, slowest)
	s.spend(300*time.Millisecond, s.lookedAt+300*time.Millisecond)
	if pause := s.affordable(0, slowest) - s.lookedAt; pause > slowest {
		t.Errorf("a later slow look is followed by a pause of %s", pause)
	}
}

func TestLooksKeepToTheirShareOfTheTime(t *testing.T) {
	for _, c := range []struct {
		cost, patience time.Duration
		most           float64
	}{
		{time.Millisecond, slowest, 0.011},
		{time.Millisecond, soonest, 0.11},
		{100 * time.Millisecond, slowest, 0.11},
		{2 * time.Second, slowest, 0.11},
	} {
		var s schedule
		if share := s.lookFor(10*time.Minute, c.cost, c.patience); share > c.most {
			t.Errorf("looks of %s, with a patience of %s, take %.3f of the time", c.cost, c.patience, share)
		}
	}
}
