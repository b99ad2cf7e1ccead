package proxy

import (
	"io"
	"math/rand/v2"
	"reflect"
	"sync"
	"sync/atomic"

	"pglockorder/config"
	"pglockorder/internal/connection/relay"
	"pglockorder/internal/connection/session"
	"pglockorder/internal/connection/track"
	"pglockorder/internal/limit/panics"
)

// wrap puts something between the driver and every later session.
func (s *Server) wrap(around func(*session.Session) relay.Machine) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.driver = wrapper{s.driver, around}
}

type wrapper struct {
	relay.Driver
	around func(*session.Session) relay.Machine
}

func (w wrapper) Relay(client, server relay.Leg, m relay.Machine) {
	w.Driver.Relay(client, server, w.around(m.(*session.Session)))
}

// Chop makes every later connection see its input, from both sides, in pieces of random sizes.
func (s *Server) Chop(seed uint64) {
	s.wrap(func(m *session.Session) relay.Machine {
		return chopped{m, rand.New(rand.NewPCG(seed, uint64(len(m.Snapshot().Application))))}
	})
}

type chopped struct {
	relay.Machine
	random *rand.Rand
}

func (c chopped) FromClient(data []byte, out *relay.Output) { c.chop(data, out, c.Machine.FromClient) }
func (c chopped) FromServer(data []byte, out *relay.Output) { c.chop(data, out, c.Machine.FromServer) }

func (c chopped) chop(data []byte, out *relay.Output, feed func([]byte, *relay.Output)) {
	for len(data) > 0 {
		piece := append([]byte(nil), data[:min(len(data), 1+c.random.IntN(1<<c.random.IntN(8)))]...)
		feed(piece, out)
		clear(piece) // the machine may not keep what it was lent
		data = data[len(piece):]
	}
}

// WatchSlowWork returns a function that reports whether some later connection is in the middle of slow work.
func (s *Server) WatchSlowWork() func() bool {
	var busy atomic.Int32
	s.wrap(func(m *session.Session) relay.Machine { return slowWork{m, &busy} })
	return func() bool { return busy.Load() > 0 }
}

type slowWork struct {
	relay.Machine
	busy *atomic.Int32
}

func (w slowWork) Resume(mayBlock bool, out *relay.Output) {
	if mayBlock {
		w.busy.Add(1)
		defer w.busy.Add(-1)
	}
	w.Machine.Resume(mayBlock, out)
}

// Sabotage makes the analysis of a connection panic at its next violation.
func (s *Server) Sabotage(pid uint32) {
	victim := s.shownClusters()[0].Member(pid).Session
	mu := privateField[sync.Mutex](victim, "mu")
	mu.Lock()
	defer mu.Unlock()
	tracker := privateField[track.Tracker](victim, "tracker")
	rules := tracker.Rules
	*tracker = track.New(tracker.Client, nil)
	tracker.Rules = rules
	tracker.Rules.Policy.Enforce = false
	tracker.SetDefaults(track.Defaults{track.SearchPath: "public"})
}

// privateField saves the session from having a hook that only a test would use.
func privateField[T any](of *session.Session, name string) *T {
	return (*T)(reflect.ValueOf(of).Elem().FieldByName(name).Addr().UnsafePointer())
}

// StartSabotaged is Start for a server in which one kind of work panics for as long as a flag is set.
func StartSabotaged(cfg *config.Config, logTo io.Writer, work panics.Work, on *atomic.Bool) (*Server, error) {
	return start(cfg, logTo, func(c panics.Container) panics.Container { return saboteur{c, work, on} })
}

type saboteur struct {
	panics.Container
	work panics.Work
	on   *atomic.Bool
}

func (s saboteur) Contain(work panics.Work, do func()) bool {
	if work == s.work && s.on.Load() {
		do = func() { panic("sabotage") }
	}
	return s.Container.Contain(work, do)
}
