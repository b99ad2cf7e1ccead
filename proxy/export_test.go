package proxy

import (
	"math/rand/v2"

	"pglockorder/internal/relay"
)

// Chop makes every later connection see its input, from both sides, in pieces of random sizes.
func (s *Server) Chop(seed uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.driver = chopper{s.driver, seed}
}

type chopper struct {
	relay.Driver
	seed uint64
}

func (c chopper) Relay(client, server relay.Leg, m relay.Machine) {
	c.Driver.Relay(client, server, chopped{m, rand.New(rand.NewPCG(c.seed, uint64(len(m.(*session).Application))))})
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

// Holds reports whether a connection's next message is waiting for slow work.
func (s *Server) Holds(pid uint32) bool {
	s.mu.Lock()
	c := s.byPID[pid]
	s.mu.Unlock()
	c.Lock()
	defer c.Unlock()
	return c.out != nil
}

// Sabotage makes the analysis of a connection panic at its next statement.
func (s *Server) Sabotage(pid uint32) {
	s.mu.Lock()
	c := s.byPID[pid]
	s.mu.Unlock()
	c.Lock()
	defer c.Unlock()
	c.sending = &transaction{}
}
