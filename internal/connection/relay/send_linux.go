package relay

const (
	// maxEvents bounds the sockets that a loop serves in one round, and maxBatchedSends its sends that wait for the round's end.
	maxEvents       = 128
	maxBatchedSends = 128
	// maxBatchedSize is the size past which copying a send into the batch costs more than batching saves.
	maxBatchedSize = 4 << 10
)

// A batch collects a round's small sends, at most one for each socket.
type batch struct {
	ring  *ring // nil if sends are made one by one
	sends []transfer
	bytes []byte
}

// add writes what is pending and then data, now or at the next flush.
func (b *batch) add(s *side, data []byte) {
	if s.batched || len(b.sends) == maxBatchedSends || len(b.bytes)+maxBatchedSize > readSize {
		b.flush()
	}
	switch {
	case s.broken || len(data)+len(s.pending) == 0:
		s.pending = nil
	case len(s.pending) > 0:
		write := s.transfer(append(s.pending, data...))
		write.send()
		s.pending = write.unsent()
	case b.ring != nil && len(data) <= maxBatchedSize:
		b.bytes = append(b.bytes, data...)
		b.sends = append(b.sends, s.transfer(b.bytes[len(b.bytes)-len(data):]))
		s.batched = true
	default:
		write := s.transfer(data)
		write.send()
		s.pending = append([]byte(nil), write.unsent()...)
	}
}

func (b *batch) flush() {
	tried := 0
	if len(b.sends) > 1 {
		tried = b.ring.submit(opSend, b.sends)
	}
	for i := range b.sends {
		write := &b.sends[i]
		if i >= tried {
			write.send()
		}
		write.side.pending = append([]byte(nil), write.unsent()...)
		write.side.batched = false
	}
	clear(b.sends)
	b.sends = b.sends[:0]
	b.bytes = b.bytes[:0]
}

// unsent returns the bytes that remain to be sent. After a permanent error it marks the side as broken and returns nil.
func (t *transfer) unsent() []byte {
	if t.errno != 0 && !t.mayRetry() {
		t.side.broken = true
	}
	if t.side.broken || t.moved == len(t.data) {
		return nil
	}
	return t.data[t.moved:]
}
