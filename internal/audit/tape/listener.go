package tape

import (
	"bytes"
	"encoding/binary"
	"slices"

	"pglockorder/wire"
)

const (
	// maxRunBytes bounds one run, and so one message too.
	maxRunBytes = 64 << 20
	// maxReturnedRows and maxReturnedBytes bound what is kept of a result: its rows, and each of their values.
	maxReturnedRows  = 1000
	maxReturnedBytes = 40
)

// A Listener reads both directions of one client's connection, after its start-up packet, and adds its runs to a tape.
type Listener struct {
	runs                   runMaker
	fromClient, fromServer []byte // the start of a message
	prepared               map[string]prepared
	portals                map[string]*request
	pending                []*request
	isSkipping             bool // the server is ignoring messages until the next Sync
}

type prepared struct {
	sql   string
	types []uint32
}

// A request awaits the server's reply. Without SQL it is a Sync or the end of a Query, or else the next part of a portal.
type request struct {
	Sent
	isSync, isQueryEnd bool
	keepsResult        bool
	formats            wire.FormatCodes
}

// Listen starts to record a session. The settings are the statements that give a new session its start-up parameters.
func (t *Tape) Listen(database int, settings []string) *Listener {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sessions++
	return &Listener{
		runs:     runMaker{tape: t, run: Run{Session: t.sessions, Database: database, Settings: settings}, initial: settings},
		prepared: map[string]prepared{},
		portals:  map[string]*request{},
	}
}

// FromClient takes the next bytes that the client has sent.
func (l *Listener) FromClient(data []byte) { l.split(&l.fromClient, data, l.clientMessage) }

// ToClient takes the next bytes that the client is sent.
func (l *Listener) ToClient(data []byte) { l.split(&l.fromServer, data, l.serverMessage) }

// Close ends the session.
func (l *Listener) Close() { l.runs.close() }

func (l *Listener) split(buffer *[]byte, data []byte, each func(kind byte, body []byte)) {
	if len(data) == 0 || l.runs.tape.IsCut() {
		return
	}
	rest := append(*buffer, data...)
	for len(rest) >= wire.HeaderSize {
		size := 1 + int(binary.BigEndian.Uint32(rest[1:]))
		if size < wire.HeaderSize || size > maxRunBytes {
			l.runs.tape.cut()
			return
		}
		if size > len(rest) {
			break
		}
		each(rest[0], rest[wire.HeaderSize:size])
		rest = rest[size:]
	}
	*buffer = rest
}

func (l *Listener) clientMessage(kind byte, body []byte) {
	c := wire.Read(body)
	switch kind {
	case wire.Query:
		for _, sent := range Split(string(c.Text())) {
			l.push(&request{Sent: sent, keepsResult: makesValues(sent.SQL)})
		}
		l.push(&request{isSync: true, isQueryEnd: true})
	case wire.Parse:
		name, sql := string(c.Text()), string(c.Text())
		l.prepared[name] = prepared{sql, c.OIDs(nil)}
	case wire.Bind:
		l.bind(&c)
	case wire.Execute:
		name := string(c.Text())
		first := l.portals[name]
		if first == nil {
			first = &request{}
		}
		delete(l.portals, name)
		l.push(first)
	case wire.Close:
		if isStatement := bytes.HasPrefix(body, []byte("S")); isStatement {
			delete(l.prepared, string(bytes.TrimSuffix(body[1:], []byte{0})))
		}
	case wire.Sync, wire.FunctionCall:
		l.push(&request{isSync: true})
	case wire.CopyData:
		if head := l.head(); head != nil && l.runs.charge(len(body)) {
			head.CopyData = append(head.CopyData, body...)
		}
	case wire.CopyDone, wire.CopyFail:
		// The server ignores a Sync that comes during COPY.
		l.pending = slices.DeleteFunc(l.pending, func(r *request) bool { return r.isSync && !r.isQueryEnd })
	}
}

func (l *Listener) bind(c *wire.Cursor) {
	portal, statement := string(c.Text()), l.prepared[string(c.Text())]
	r := &request{keepsResult: makesValues(statement.sql)}
	if statements := Split(statement.sql); len(statements) > 0 {
		r.Sent = statements[0]
	}
	r.Parameters = readCells(c, c.Formats(), maxRunBytes)
	for i := range min(len(r.Parameters), len(statement.types)) {
		r.Parameters[i].Type = statement.types[i]
	}
	r.formats = slices.Clone(c.Formats())
	l.portals[portal] = r
}

// readCells reads a counted list of values. One that is longer than most bytes is taken as NULL.
func readCells(c *wire.Cursor, formats wire.FormatCodes, most int) (cells []Cell) {
	for i := range c.Uint16() {
		if value := c.Value(); value == nil || len(value) > most {
			cells = append(cells, Cell{Null: true})
		} else {
			cells = append(cells, Cell{Data: bytes.Clone(value), Binary: formats.Binary(i)})
		}
	}
	return cells
}

func (l *Listener) push(r *request) {
	if r.isSync || !l.isSkipping {
		l.isSkipping = false
		l.pending = append(l.pending, r)
	}
}

// head returns the statement that the server is working on, or nil.
func (l *Listener) head() *request {
	if len(l.pending) == 0 || l.pending[0].isSync {
		return nil
	}
	return l.pending[0]
}

func (l *Listener) serverMessage(kind byte, body []byte) {
	head := l.head()
	switch kind {
	case wire.DataRow:
		if c := wire.Read(body); head != nil && head.keepsResult && len(head.Returned) < maxReturnedRows {
			head.Returned = append(head.Returned, readCells(&c, head.formats, maxReturnedBytes))
		}
	case wire.CommandComplete, wire.EmptyQueryResponse, wire.PortalSuspended:
		if head != nil {
			head.Rows = wire.RowCount(bytes.TrimSuffix(body, []byte{0}))
			l.pending = l.pending[1:]
			l.runs.add(head.Sent)
		}
	case wire.ErrorResponse:
		if head != nil {
			head.Error = wire.ParseErrorFields(body).Get(wire.Code)
			l.runs.add(head.Sent)
		}
		for l.head() != nil {
			l.pending = l.pending[1:]
		}
		l.isSkipping = len(l.pending) == 0
	case wire.ReadyForQuery:
		if at := slices.IndexFunc(l.pending, func(r *request) bool { return r.isSync }); at >= 0 {
			l.pending = l.pending[at+1:]
		}
		if bytes.Equal(body, []byte("I")) {
			l.runs.endTransaction()
		}
	}
}
