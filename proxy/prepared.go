package proxy

import (
	"slices"

	"pglockorder/internal/keyvalue"
	"pglockorder/internal/sqltext"
	"pglockorder/internal/statement"
	"pglockorder/wire"
)

// Limits on what one connection has prepared or bound. What is past them runs unanalysed.
const (
	maxPrepared      = 10_000
	maxPreparedBytes = 32 << 20
	maxPortals       = 1_000
	maxPortalBytes   = 32 << 20
	// reusable is the most memory that the unnamed statement and portal keep for their successors.
	reusable = 4 << 10
)

// A prepared is a prepared statement, made by Parse or by PREPARE.
type prepared struct {
	text      []byte
	statement sqltext.Statement
	command   sqltext.Command
	plan      *statement.Plan
	types     []uint32
	typeNames []string
	edition   uint32 // of the unnamed statement, which is reused
	refused   bool   // its Parse failed or was skipped, so what was bound under its name is another
}

// A portal is a statement with its values.
type portal struct {
	prepared *prepared // nil if it is not known
	values   []byte    // the Bind message from its formats on; empty if that was too large
	started  step      // of its first Execute
	begun    uint32    // the transaction of that
	edition  uint32    // of the unnamed portal, which is reused
}

// statements is what a session has prepared and bound.
type statements struct {
	unnamed       *prepared
	named         map[string]*prepared
	preparedBytes int
	portal        portal
	portals       map[string]*portal
	portalBytes   int
	// unexecuted has been parsed or bound since the last Execute, which takes its tables' locks.
	unexecuted *prepared
}

// An undo restores prepared statements if the request that changed them fails.
type undo struct {
	name     string
	previous *prepared
	all      map[string]*prepared
}

func (p *prepared) size() int {
	if p == nil {
		return 0
	}
	return 512 + len(p.text) + 2*len(p.statement.Shape) + 32*len(p.statement.Slots)
}

func (p *prepared) read(sql []byte, d sqltext.Dialect) *prepared {
	p.text = append(p.text[:0], sql...)
	p.plan = nil
	p.refused = false
	p.edition++
	for at := p.statement.Scan(p.text, 0, d); len(p.statement.Shape) == 0 && at < len(p.text); {
		at = p.statement.Scan(p.text, at, d)
	}
	p.command = p.statement.Command()
	if len(p.statement.Shape) == 0 {
		p.command.Verb = sqltext.Inert
	}
	return p
}

func (s *statements) find(name []byte) *prepared {
	if len(name) == 0 {
		return s.unnamed
	}
	return s.named[string(name)]
}

func (s *statements) put(name string, p *prepared) {
	s.preparedBytes -= s.named[name].size()
	delete(s.named, name)
	if p == nil {
		return
	}
	// Transaction control and DDL matter most, so they have as much room again.
	room := 1
	if ddl := p.statement.DDL(); p.command.Controls() || ddl.Blocks || ddl.Procedural {
		room = 2
	}
	if len(s.named) < room*maxPrepared && s.preparedBytes+p.size() <= room*maxPreparedBytes {
		if s.named == nil {
			s.named = map[string]*prepared{}
		}
		s.named[name] = p
		s.preparedBytes = s.preparedBytes + p.size()
	}
}

func (s *statements) replace(name string, p *prepared, step *step) {
	step.extra().undo = &undo{name: name, previous: s.named[name]}
	s.put(name, p)
}

func (s *statements) forgetPrepared(step *step) {
	if len(s.named) > 0 {
		step.extra().undo = &undo{all: s.named}
		s.named = nil
		s.preparedBytes = 0
	}
}

func (s *statements) restore(u *undo) {
	if u.all == nil {
		s.put(u.name, u.previous)
	}
	for name, p := range u.all {
		s.put(name, p)
	}
}

func (s *session) prepareInSQL(st *sqltext.Statement, step *step) {
	name, types, body := st.Prepared(s.View.Dialect)
	s.replace(name, (&prepared{typeNames: types}).read(body, s.View.Dialect), step)
}

func (s *session) deallocate(st *sqltext.Statement, step *step) {
	if name, all := st.Object(); all {
		s.forgetPrepared(step)
	} else {
		s.replace(name, nil, step)
	}
}

// parse records a Parse message, of which body may be only the start.
func (s *session) parse(body []byte, whole bool) {
	step := &s.queue.Push(wire.Parse, false).Note
	c := wire.Read(body)
	name, sql := c.Text(), c.Text()
	var p *prepared
	if whole && !c.Short() && s.readable(sql) {
		// The unnamed statement's memory is reused, unless a portal that may yet run refers to it.
		p = s.unnamed
		if len(name) > 0 || p == nil || cap(p.text) > reusable || len(s.portals) > 0 || s.portal.prepared == p && s.portal.started.txn == nil {
			p = &prepared{}
		}
		p.read(sql, s.View.Dialect).types = c.OIDs(p.types[:0])
		step.prepared = p
		step.edition = p.edition
	}
	s.unexecuted = p
	if len(name) == 0 {
		s.unnamed = p
	} else {
		s.replace(string(name), p, step)
	}
}

func (s *statements) findPortal(name []byte) *portal {
	if len(name) == 0 {
		return &s.portal
	}
	return s.portals[string(name)]
}

func (s *statements) closePortal(name []byte) {
	if len(name) == 0 {
		s.portal.prepared = nil
	} else if p := s.portals[string(name)]; p != nil {
		s.portalBytes -= len(p.values)
		delete(s.portals, string(name))
	}
}

// bind records a Bind message, of which body may be only the start.
func (s *session) bind(body []byte, whole bool) {
	step := &s.queue.Push(wire.Bind, false).Note
	c := wire.Read(body)
	name := c.Text()
	source := s.find(c.Text())
	values := c.Rest()
	p := &s.portal
	if len(name) > 0 {
		s.closePortal(name)
		if s.portals == nil {
			s.portals = map[string]*portal{}
			s.portalBytes = 0
		}
		p = new(portal)
		if len(s.portals) < maxPortals {
			s.portals[string(name)] = p
			whole = whole && s.portalBytes+len(values) <= maxPortalBytes
		}
	}
	p.edition++
	step.portal = p
	step.edition = p.edition
	p.prepared = source
	p.values = p.values[:0]
	p.started.txn = nil
	if whole {
		p.values = append(p.values, values...)
	}
	s.unexecuted = source
	if len(name) > 0 {
		s.portalBytes += len(p.values)
	}
}

// disown undoes what was assumed of a Parse or Bind that failed or was skipped.
func (s *statements) disown(request *wire.Request[step]) {
	step := &request.Note
	if p := step.prepared; request.Kind == wire.Parse && p != nil && p.edition == step.edition {
		p.refused = true
		if p == s.unnamed {
			s.unnamed = nil
		}
	}
	if p := step.portal; p != nil && p.edition == step.edition {
		p.prepared = nil
	}
}

func (s *session) describe(body []byte) {
	step := &s.queue.Push(wire.Describe, false).Note
	if c := wire.Read(body); string(c.Bytes(1)) == "S" {
		step.prepared = s.find(c.Text())
		if step.prepared != nil {
			step.edition = step.prepared.edition
		}
	}
}

func (s *session) close(body []byte) {
	step := &s.queue.Push(wire.Close, false).Note
	c := wire.Read(body)
	switch kind, name := string(c.Bytes(1)), c.Text(); {
	case kind == "P":
		s.closePortal(name)
	case len(name) > 0:
		s.replace(string(name), nil, step)
	}
}

// declare gives parameter i the type that the statement was prepared with, if there is one.
func (p *prepared) declare(parameter *statement.Parameter, i int, schema *statement.Schema) {
	var declared keyvalue.Type
	const unknownOID = 705
	switch {
	case schema == nil || parameter.Typed:
		return
	case i < len(p.types) && p.types[i] != 0 && p.types[i] != unknownOID:
		declared = schema.Type(p.types[i])
	case i < len(p.typeNames):
		name := p.typeNames[i]
		if at := slices.Index([]byte(name), '['); at > 0 {
			name = name[:at-1]
		}
		declared = schema.TypeNamed(name)
	default:
		return
	}
	parameter.As = declared.Kind
	parameter.Typed = true
}

// parameters reads a portal's values and result formats.
func (s *session) parameters(p *portal, schema *statement.Schema) ([]statement.Parameter, statement.Formats) {
	sc := s.borrow()
	c := wire.Read(p.values)
	formats := c.Formats()
	sc.parameters = sc.parameters[:0]
	for i, n := 0, c.Uint16(); i < n && !c.Short(); i++ {
		data := c.Value()
		sc.parameters = append(sc.parameters, statement.Parameter{Datum: keyvalue.Datum{Data: data, Null: data == nil, Binary: formats.Binary(i)}})
		p.prepared.declare(&sc.parameters[i], i, schema)
	}
	formats = c.Formats()
	results := statement.Formats{All: formats.Len() == 1 && formats.Binary(0), Listed: formats.Len() > 1}
	for i := 0; results.Listed && i < min(formats.Len(), 64); i++ {
		if formats.Binary(i) {
			results.Columns |= 1 << i
		}
	}
	if c.Short() {
		return nil, statement.Formats{Unknown: true}
	}
	return sc.parameters, results
}
