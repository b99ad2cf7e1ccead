package relay

const (
	// maxBatchedReads bounds the reads in one io_uring submission, and batchedReadSize the bytes in each.
	maxBatchedReads = 32
	batchedReadSize = 16 << 10
)

// A readBatch collects sockets that are ready to be read, and gives each a part of one buffer.
type readBatch struct {
	reads  []transfer
	buffer []byte
}

// read reads a socket once, so that a busy one cannot keep the loop from the others.
// It does so now, or at the next call of readBatched.
func (l *loop) read(s *side) {
	if l.batch.ring == nil || s.streaming {
		read := s.transfer(l.received)
		read.receive()
		l.finishRead(&read)
		return
	}
	b := &l.readBatch
	part := b.buffer[len(b.reads)*batchedReadSize:][:batchedReadSize]
	b.reads = append(b.reads, s.transfer(part))
	if len(b.reads) == maxBatchedReads {
		l.readBatched()
	}
}

func (l *loop) readBatched() {
	b := &l.readBatch
	tried := 0
	if len(b.reads) > 1 {
		tried = l.batch.ring.submit(opReceive, b.reads)
	}
	for i := range b.reads {
		if i >= tried {
			b.reads[i].receive()
		}
		l.finishRead(&b.reads[i])
	}
	clear(b.reads)
	b.reads = b.reads[:0]
}

// finishRead tells a link's machine what a read has brought.
func (l *loop) finishRead(read *transfer) {
	s := read.side
	s.streaming = read.moved >= batchedReadSize
	l.out.Needs = s.link.state
	switch {
	case read.mayRetry():
	case read.moved == 0:
		l.ended(s, read.errno == 0)
	default:
		l.deliver(s, read.data[:read.moved])
	}
	l.collect(s.link)
}
