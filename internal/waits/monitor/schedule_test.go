package monitor

import (
	"testing"
	"time"
)

// pollFor takes each look as soon as the schedule allows, and returns the share of the time that they took.
func (s *schedule) pollFor(length, cost, maxPause time.Duration) float64 {
	start, spent := s.polledAt, time.Duration(0)
	for s.polledAt < start+length {
		began := s.affordable(0, maxPause)
		s.spend(cost, began+cost)
		spent += cost
	}
	return float64(spent) / float64(s.polledAt-start)
}

func TestOneSlowPollDoesNotPutOffTheNext(t *testing.T) {
	var s schedule
	s.spend(300*time.Millisecond, 300*time.Millisecond)
	if pause := s.affordable(0, slowest) - s.polledAt; pause > slowest {
		t.Errorf("the first slow look is followed by a pause of %s", pause)
	}
	// A time of costly polls is forgotten.
	s.pollFor(time.Hour, time.Second, slowest)
	s.pollFor(time.Minute, time.Millisecond, slowest)
	s.spend(300*time.Millisecond, s.polledAt+300*time.Millisecond)
	if pause := s.affordable(0, slowest) - s.polledAt; pause > slowest {
		t.Errorf("a later slow look is followed by a pause of %s", pause)
	}
}

func TestPollsKeepToTheirShareOfTheTime(t *testing.T) {
	for _, c := range []struct {
		cost, maxPause time.Duration
		most           float64
	}{
		{time.Millisecond, slowest, 0.011},
		{time.Millisecond, soonest, 0.11},
		{100 * time.Millisecond, slowest, 0.11},
		{2 * time.Second, slowest, 0.11},
	} {
		var s schedule
		if share := s.pollFor(10*time.Minute, c.cost, c.maxPause); share > c.most {
			t.Errorf("looks of %s, with a patience of %s, take %.3f of the time", c.cost, c.maxPause, share)
		}
	}
}
