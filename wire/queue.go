package wire

import "slices"

// Statement is a request kind that is not a client message type. A simple Query is queued as one Statement for each SQL
// statement in it, followed by an entry of kind Query, which ReadyForQuery answers.
const Statement = 's'

// An Outstanding is a message that awaits its reply, with what its sender wants to remember of it.
type Outstanding[T any] struct {
	Kind   byte
	Hidden bool // the proxy sent it, so the client must not see its replies
	Note   T
}

// A Queue holds the requests that the server has not finished with, oldest first.
type Queue[T any] struct {
	items    []Outstanding[T]
	head     int
	skipping bool
	copying  bool
	answered bool // a statement has ended since the last ReadyForQuery
	open     bool // extended messages have been sent since the last Sync
}

// Len is the number of requests.
func (q *Queue[T]) Len() int { return len(q.items) - q.head }

// Newest yields the requests, from the one that was sent last to the head.
func (q *Queue[T]) Newest(yield func(*Outstanding[T]) bool) {
	for i := len(q.items) - 1; i >= q.head && yield(&q.items[i]); i-- {
	}
}

// Skipping reports whether the server, after an error, will ignore everything before the next Sync.
func (q *Queue[T]) Skipping() bool { return q.skipping }

// Copying reports whether the server is waiting for the client's COPY data.
func (q *Queue[T]) Copying() bool { return q.copying }

// Unsynced reports whether extended-protocol messages have been sent that no Sync has followed.
func (q *Queue[T]) Unsynced() bool { return q.open }

// Head returns the request that the server is working on, or nil. It is valid until the queue changes.
func (q *Queue[T]) Head() *Outstanding[T] {
	if q.head == len(q.items) {
		return nil
	}
	return &q.items[q.head]
}

// Push records a request. It returns nil for a Sync during COPY, which gets no reply.
func (q *Queue[T]) Push(kind byte, hidden bool) *Outstanding[T] {
	if kind == Sync && q.copying {
		return nil
	}
	if kind == Sync {
		q.skipping = false
	}
	q.open = isExtended(kind)
	if q.head > 0 && len(q.items) == cap(q.items) && q.head >= q.Len() {
		q.items = slices.Delete(q.items, 0, q.head)
		q.head = 0
	}
	// Slots are zeroed when their requests are removed, so only Kind and Hidden need to be set.
	q.items = slices.Grow(q.items, 1)[:len(q.items)+1]
	pushed := &q.items[len(q.items)-1]
	pushed.Kind = kind
	pushed.Hidden = hidden
	return pushed
}

// EndCopy records a CopyDone or a CopyFail.
func (q *Queue[T]) EndCopy() {
	if !q.copying && q.Len() > 0 {
		// The client has ended the COPY before the CopyInResponse arrived. Leave a marker, so that StartCopy knows from
		// where on the server answers Syncs again.
		q.items = append(q.items, Outstanding[T]{Kind: CopyDone})
	}
	q.copying = false
}

// StartCopy records a CopyInResponse: the server ignores Syncs from the present request to the end of the data.
func (q *Queue[T]) StartCopy() {
	waiting := q.items[q.head:]
	end := slices.IndexFunc(waiting, func(r Outstanding[T]) bool { return r.Kind == CopyDone })
	q.copying = end < 0
	if q.copying {
		end = len(waiting) - 1
	}
	kept := slices.DeleteFunc(waiting[:end+1], func(r Outstanding[T]) bool { return r.Kind == Sync || r.Kind == CopyDone })
	q.items = slices.Delete(q.items, q.head+len(kept), q.head+end+1)
}

// Pop removes the head.
func (q *Queue[T]) Pop() {
	for q.head < len(q.items) {
		q.items[q.head] = Outstanding[T]{}
		q.head++
		if q.head == len(q.items) || q.items[q.head].Kind != CopyDone {
			break
		}
	}
	if q.head == len(q.items) {
		const worthKeeping = 32
		q.items = q.items[:0]
		q.head = 0
		if cap(q.items) > worthKeeping {
			q.items = nil
		}
	}
}

// Completed returns the head if a message of type reply is the last reply to it, and otherwise nil. ErrorResponse and
// ReadyForQuery go to Fail and Ready instead.
func (q *Queue[T]) Completed(reply byte) *Outstanding[T] {
	head := q.Head()
	if head == nil {
		return nil
	}
	var done bool
	switch reply {
	case ParseComplete:
		done = head.Kind == Parse
	case BindComplete:
		done = head.Kind == Bind
	case CloseComplete:
		done = head.Kind == Close
	case RowDescription, NoData:
		done = head.Kind == Describe
	case CommandComplete, EmptyQueryResponse, PortalSuspended:
		done = head.Kind == Execute || head.Kind == Statement
		q.answered = true
	}
	if !done {
		return nil
	}
	return head
}

func isExtended(kind byte) bool {
	return kind == Parse || kind == Bind || kind == Describe || kind == Execute || kind == Close
}

// Fail records an error. It removes the failed request and those that the server skips because of it,
// after giving them to drop, newest first.
func (q *Queue[T]) Fail(drop func(*Outstanding[T])) {
	q.answered = true
	q.copying = false
	if q.Len() == 0 {
		return
	}
	waiting := q.items[q.head:]
	extended := isExtended(waiting[0].Kind)
	end := slices.IndexFunc(waiting, func(r Outstanding[T]) bool {
		return r.Kind == Sync || !extended && (r.Kind == Query || r.Kind == FunctionCall)
	})
	if end < 0 {
		end = len(waiting)
		q.skipping = extended
	}
	for i := end - 1; i >= 0; i-- {
		drop(&waiting[i])
	}
	for left := q.Len() - end; q.Len() > left; {
		q.Pop()
	}
}

// Ready records a ReadyForQuery and returns the request that it completes, for the caller to Pop. It returns nil if there is
// none: a Sync sent during COPY is not queued, but the server does answer it if the COPY has already failed.
func (q *Queue[T]) Ready(drop func(*Outstanding[T])) *Outstanding[T] {
	answered := q.answered
	q.answered = false
	for head := q.Head(); answered && head != nil && head.Kind == Statement; head = q.Head() {
		drop(head)
		q.Pop()
	}
	head := q.Head()
	if head != nil && (head.Kind == Sync || head.Kind == FunctionCall || head.Kind == Query && answered) {
		return head
	}
	q.skipping = false
	return nil
}
