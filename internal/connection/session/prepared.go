package session

import (
	"strings"

	"github.com/jackc/pgx/v5/pgtype"

	"pglockorder/internal/connection/dialogue"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/planner"
	"pglockorder/wire"
)

// Limits on the prepared statements of one connection. Statements beyond them run without analysis.
const (
	maxPrepared      = 10_000
	maxPreparedBytes = 32 << 20
	// reusable is the largest buffer that the unnamed statement or portal keeps for the next Parse or Bind.
	reusable = 4 << 10
)

// A prepared is a prepared statement, made by Parse or by PREPARE.
type prepared struct {
	*source
	plan      *planner.Plan // the last that it ran with
	types     []uint32      // of its parameters, from Parse or Describe
	typeNames []string      // or from PREPARE
	edition   uint32
	refused   bool // its Parse failed or was skipped, so a Bind of its name got some other statement
}

func (p *prepared) read(sql []byte, d lexer.Dialect) {
	if p.source == nil {
		p.source = new(source)
	}
	p.scan(sql, d)
	p.plan = nil
	p.refused = false
	p.edition++
}

func (p *prepared) execution() execution {
	return execution{statement: &p.statement, command: p.command, plan: p.plan}
}

// size estimates the memory that p holds. It may be nil.
func (p *prepared) size() int {
	if p == nil {
		return 0
	}
	return p.source.size()
}

// declare gives parameter i the type that the statement was prepared with, if there is one.
func (p *prepared) declare(parameter *planner.Parameter, i int, schema *planner.Schema) {
	switch {
	case parameter.Typed:
		return
	case i < len(p.types) && p.types[i] != 0 && p.types[i] != pgtype.UnknownOID:
		parameter.As = schema.Kind(p.types[i])
	case i < len(p.typeNames):
		element, _, _ := strings.Cut(p.typeNames[i], " [")
		parameter.As = schema.KindNamed(element)
	default:
		return
	}
	parameter.Typed = true
}

// preparedStatements is what a session has prepared.
type preparedStatements struct {
	shared  *Shared
	unnamed *prepared
	named   map[string]*prepared
	bytes   int // of the named ones
	// unexecuted is the statement that has been parsed or bound since the last Execute, or nil.
	unexecuted *prepared
	latest     *prepared // the statement most recently parsed or bound
}

// An undo restores named statements if the request that changed them fails.
type undo struct {
	name     string
	previous *prepared
	all      map[string]*prepared
}

func (ps *preparedStatements) find(name []byte) *prepared {
	if len(name) == 0 {
		return ps.unnamed
	}
	return ps.named[string(name)]
}

// put stores p under name, replacing any statement of that name. A nil p only removes the old one.
func (ps *preparedStatements) put(name string, p *prepared) {
	if old := ps.named[name]; old != nil {
		ps.bytes -= old.size()
		ps.shared.release(old.source)
		delete(ps.named, name)
	}
	if p == nil {
		return
	}
	// Transaction control and DDL are the most important to track, so their limits are twice as high.
	room := 1
	if ddl := p.statement.DDL(); p.command.Controls() || ddl.Blocks || ddl.Procedural {
		room = 2
	}
	if len(ps.named) >= room*maxPrepared || ps.bytes+p.size() > room*maxPreparedBytes {
		return
	}
	shared := ps.shared.share(p.source, room == 2)
	if shared == nil {
		return
	}
	p.source = shared
	if ps.named == nil {
		ps.named = map[string]*prepared{}
	}
	ps.named[name] = p
	ps.bytes += p.size()
}

func (ps *preparedStatements) replace(name string, p *prepared, r *request) {
	r.extra().undo = &undo{name: name, previous: ps.named[name]}
	ps.put(name, p)
}

func (ps *preparedStatements) forgetAll(r *request) {
	if len(ps.named) > 0 {
		r.extra().undo = &undo{all: ps.named}
		ps.clear()
	}
}

// clear forgets the named statements.
func (ps *preparedStatements) clear() {
	for _, p := range ps.named {
		ps.shared.release(p.source)
	}
	ps.named = nil
	ps.bytes = 0
}

// disown reverts the changes that a failed or skipped request made to the prepared statements.
func (ps *preparedStatements) disown(kind byte, r *request) {
	if r.rare != nil && r.rare.undo != nil {
		ps.restore(r.rare.undo)
	}
	if p := r.prepared; kind == wire.Parse && p != nil && p.edition == r.edition {
		p.refused = true
		if p == ps.unnamed {
			ps.unnamed = nil
		}
	}
}

func (ps *preparedStatements) restore(u *undo) {
	if u.all == nil {
		ps.put(u.name, u.previous)
	}
	for name, p := range u.all {
		ps.put(name, p)
	}
}

// parse records a Parse message.
func (s *Session) parse(m clientMessage) {
	r := s.push(wire.Parse)
	fields := wire.Read(m.body)
	name := fields.Text()
	sql := fields.Text()
	var p *prepared
	if m.whole && !fields.Short() && s.encoding.CanRead(sql) {
		p = s.prepared.unnamed
		if len(name) > 0 || p == nil || cap(p.text) > reusable || s.portals.mayRun(p) {
			p = &prepared{}
		}
		p.read(sql, s.tracker.View.Dialect)
		p.types = fields.OIDs(p.types[:0])
		r.prepared = p
		r.edition = p.edition
	}
	s.prepared.unexecuted = p
	s.prepared.latest = p
	if len(name) == 0 {
		s.prepared.unnamed = p
	} else {
		s.prepared.replace(string(name), p, r)
	}
}

// describe records a Describe message.
func (s *Session) describe(m clientMessage) {
	r := s.push(wire.Describe)
	if kind, name := readObject(m); kind == dialogue.PreparedStatement {
		r.prepared = s.prepared.find(name)
	}
	if r.prepared != nil {
		r.edition = r.prepared.edition
	}
}

// learnTypes reads the ParameterDescription that answers a Describe.
func (r *request) learnTypes(body []byte) {
	if p := r.prepared; p != nil && p.edition == r.edition {
		fields := wire.Read(body)
		p.types = fields.OIDs(p.types[:0])
	}
}

// close records a Close message.
func (s *Session) close(m clientMessage) {
	r := s.push(wire.Close)
	kind, name := readObject(m)
	switch {
	case kind == dialogue.Portal:
		s.portals.close(name)
	case len(name) > 0:
		s.prepared.replace(string(name), nil, r)
	}
}

// readObject reads what a Describe or a Close names.
func readObject(m clientMessage) (kind byte, name []byte) {
	if len(m.body) == 0 {
		return 0, nil
	}
	fields := wire.Read(m.body[1:])
	return m.body[0], fields.Text()
}

func (s *Session) prepareInSQL(st *lexer.Statement, r *request) {
	name, types, body := st.Prepared(s.tracker.View.Dialect)
	p := &prepared{typeNames: types}
	p.read(body, s.tracker.View.Dialect)
	s.prepared.replace(name, p, r)
}

func (s *Session) deallocate(st *lexer.Statement, r *request) {
	if name, all := st.Object(); all {
		s.prepared.forgetAll(r)
	} else {
		s.prepared.replace(name, nil, r)
	}
}
