package proxy

import (
	"context"

	"pglockorder/internal/audit/tape"
	"pglockorder/internal/connection/relay"
)

// A SuiteRecorder keeps what clients send, for `check --prove`.
type SuiteRecorder interface {
	// Login is called before a client is connected to the server, and returns nil if the session is not to be recorded. makeWay
	// closes the proxy's own connections to some databases, until the function that it returns is called.
	Login(ctx context.Context, parameters map[string]string, makeWay func(databases []string) func()) *tape.Listener
}

// Record has the sessions that log in from now on recorded. Nil stops that.
func (s *Server) Record(r SuiteRecorder) { s.recorder.Store(&r) }

// A tap shows a listener what a client sends and is sent.
type tap struct {
	relay.Machine
	listener *tape.Listener
}

func (t tap) FromClient(data []byte, out *relay.Output) {
	t.listener.FromClient(data)
	defer t.listen(out, len(out.ToClient))
	t.Machine.FromClient(data, out)
}

func (t tap) FromServer(data []byte, out *relay.Output) {
	defer t.listen(out, len(out.ToClient))
	t.Machine.FromServer(data, out)
}

func (t tap) ClientClosed(out *relay.Output) {
	defer t.listen(out, len(out.ToClient))
	t.Machine.ClientClosed(out)
}

func (t tap) Resume(mayBlock bool, out *relay.Output) {
	defer t.listen(out, len(out.ToClient))
	t.Machine.Resume(mayBlock, out)
}

func (t tap) Close() {
	t.listener.Close()
	t.Machine.Close()
}

func (t tap) listen(out *relay.Output, from int) { t.listener.ToClient(out.ToClient[from:]) }
