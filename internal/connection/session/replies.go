package session

import (
	"pglockorder/internal/connection/track"
	"pglockorder/wire"
)

// A fate says what becomes of a message from the server.
type fate uint8

const (
	relayed  fate = iota // the client gets it as it is
	kept                 // the client gets nothing, or something else
	deferred             // handling it may block, so it is handled again on a goroutine
)

// readServer handles the server's messages, and returns forGoroutine if one needs slow work.
func (s *Session) readServer() wait {
	toClient := &s.call.out.ToClient
	for s.phase != ended {
		kind, size, arrived := s.fromServer.Next(toClient)
		if !arrived {
			return notWaiting
		}
		head := s.queue.Head()
		limit := readLimit(kind, head)
		if kind == wire.NoticeResponse && limit == 0 && s.cancelMayLand() {
			limit = largeMessage
		}
		if limit == 0 {
			s.fromServer.PassAll(toClient, kind)
			continue
		}
		if size > largeMessage && kind == wire.ErrorResponse && !s.affords(size) {
			limit = largeMessage
		}
		body, arrived := s.fromServer.Body(min(size, limit))
		if !arrived {
			return notWaiting
		}
		whole := size <= limit
		switch outcome := s.reply(kind, body, whole, head); {
		case outcome == deferred:
			return forGoroutine
		case outcome == relayed || !whole:
			s.fromServer.Pass(toClient, size)
		default:
			s.fromServer.Skip(size)
		}
	}
	return notWaiting
}

// readLimit returns how many bytes of a server message to buffer and inspect; 0 means relay it unread. head may be nil.
func readLimit(kind byte, head *wire.Outstanding[request]) int {
	hidden := head != nil && head.Hidden
	switch kind {
	case wire.DataRow:
		if hidden || head != nil && head.Note.step.Learns() {
			return largeMessage
		}
		return 0
	case wire.NoticeResponse:
		if hidesNotices(head) {
			return maxMessage
		}
		return 0
	case wire.CopyData, wire.NotificationResponse:
		return 0
	}
	return maxMessage
}

// hidesNotices reports whether notices for the request at head are kept from the client. That is so for a hidden Query, and
// for a hidden Parse, whose notices the client has already received for its own Parse of the same SQL.
func hidesNotices(head *wire.Outstanding[request]) bool {
	return head != nil && head.Hidden && (head.Kind == wire.Parse || head.Kind == wire.Query)
}

// reply handles one message. Unless whole, body is only its start.
func (s *Session) reply(kind byte, body []byte, whole bool, head *wire.Outstanding[request]) fate {
	hidden := head != nil && head.Hidden
	switch kind {
	case wire.ReadyForQuery:
		return s.ready(body)
	case wire.ErrorResponse:
		return s.failed(body, whole)
	case wire.ParameterStatus:
		s.parameterStatus(body)
		return relayed
	case wire.NoticeResponse:
		s.noticed(body)
		hidden = hidesNotices(head)
	case wire.CopyInResponse:
		s.queue.StartCopy()
	case wire.ParameterDescription:
		if head != nil {
			head.Note.learnTypes(body)
		}
	case wire.DataRow:
		s.dataRow(head, body, whole)
	default:
		if done := s.queue.Completed(kind); done != nil {
			hidden = s.completed(&done.Note, kind, body) == kept || hidden
			s.queue.Pop()
		}
	}
	if hidden {
		return kept
	}
	return relayed
}

// dataRow handles a DataRow. For a hidden statement it gives the first column to the dialogue. For a client's statement it
// reads the keys of the rows that were locked.
func (s *Session) dataRow(head *wire.Outstanding[request], body []byte, whole bool) {
	sc := s.call.borrow()
	fields := wire.Read(body)
	sc.row = sc.row[:0]
	for n := fields.Uint16(); n > 0 && !fields.Short(); n-- {
		sc.row = append(sc.row, fields.Value())
	}
	r := &head.Note
	switch {
	case head.Hidden && len(sc.row) > 0:
		s.dialogue.NoteValue(string(sc.row[0]))
	case head.Hidden:
	case !whole || fields.Short():
		s.tracker.Row(&r.step, nil, false)
	default:
		learned, complete := sc.binder.Learn(r.step.Plan(), sc.row, r.formats, s.values)
		s.tracker.Row(&r.step, learned, complete)
	}
}

// completed settles a request that has succeeded.
func (s *Session) completed(r *request, kind byte, body []byte) fate {
	s.noteGap(r)
	if !r.step.Started() {
		return relayed
	}
	fields := wire.Read(body)
	tag := fields.Text()
	completion := track.Completion{Rows: track.NoCount, Suspended: kind != wire.CommandComplete}
	if kind == wire.CommandComplete {
		completion.Rows = wire.RowCount(tag)
		completion.RolledBack = string(tag) == "ROLLBACK"
		s.counting.completed(tag, completion.Rows)
	}
	s.tracker.Done(&r.step, completion)
	s.sendWarnings(r)
	if r.rare != nil && r.rare.withhold {
		s.dialogue.NoteWithheld(tag)
		return kept
	}
	return relayed
}

// dropSkipped undoes what was assumed of a request that the server has passed over.
func (s *Session) dropSkipped(skipped *wire.Outstanding[request]) { s.drop(skipped, false) }

// drop undoes what was assumed of a request that failed or was skipped.
func (s *Session) drop(dropped *wire.Outstanding[request], isSyntaxError bool) {
	r := &dropped.Note
	s.noteFailedGap(r, isSyntaxError)
	s.prepared.disown(dropped.Kind, r)
	if p := r.portal; p != nil && p.edition == r.edition {
		p.prepared = nil
	}
	s.tracker.Dropped(&r.step)
}

func trackerStatus(status wire.TxStatus) track.BlockStatus {
	switch status {
	case wire.Idle:
		return track.Idle
	case wire.Failed:
		return track.InFailedBlock
	}
	return track.InBlock
}

// ready handles ReadyForQuery.
func (s *Session) ready(body []byte) fate {
	if len(body) > 0 {
		s.status = wire.TxStatus(body[0])
	}
	s.watch.TakeSeen()
	answered := s.queue.Ready(s.dropSkipped)
	if answered != nil {
		s.tracker.Ready(&answered.Note.step, trackerStatus(s.status))
		s.queue.Pop()
	}
	if s.queue.Len() == 0 && !s.queue.Unsynced() {
		s.tracker.Reconcile(trackerStatus(s.status))
		s.planner.endMakingWay()
		s.prepared.latest = nil
		s.memory.inTransit = 0
		if s.status == wire.Idle {
			s.portals.closeAll()
		}
	}
	if s.dialogue != nil && (answered != nil || s.dialogue.NoteStrayReady()) {
		return kept
	}
	return relayed
}
