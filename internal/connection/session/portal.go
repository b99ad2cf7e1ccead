package session

import (
	"pglockorder/internal/connection/track"
	"pglockorder/internal/sql/keys"
	"pglockorder/internal/sql/planner"
	"pglockorder/wire"
)

// Limits on the named portals of one connection. Portals beyond them run without analysis.
const (
	maxPortals     = 1_000
	maxPortalBytes = 32 << 20
)

// A portal is a prepared statement bound to parameter values.
type portal struct {
	prepared *prepared // nil if it is not known
	values   []byte    // the Bind message from its formats on; empty if that was too large
	edition  uint32

	// These are set by the portal's first Execute.
	started track.Portal
	formats planner.ResultFormats
}

// portals is what a session has bound.
type portals struct {
	unnamed portal
	named   map[string]*portal
	bytes   int // of the named ones' values
}

func (ps *portals) find(name []byte) *portal {
	if len(name) == 0 {
		return &ps.unnamed
	}
	return ps.named[string(name)]
}

// mayRun reports whether some portal may still execute p, in which case p's memory must not be reused.
func (ps *portals) mayRun(p *prepared) bool {
	return len(ps.named) > 0 || ps.unnamed.prepared == p && !ps.unnamed.started.Started()
}

// started notes a portal's first Execute, after which its values are of no more use.
func (ps *portals) started(p *portal, at track.Portal) {
	p.started = at
	if p == &ps.unnamed && cap(p.values) > reusable {
		p.values = nil
	}
}

func (ps *portals) close(name []byte) {
	if len(name) == 0 {
		ps.unnamed.prepared = nil
	} else if p := ps.named[string(name)]; p != nil {
		ps.bytes -= len(p.values)
		delete(ps.named, string(name))
	}
}

// closeAll forgets all portals, as the server does at the end of a transaction.
func (ps *portals) closeAll() {
	ps.unnamed.prepared = nil
	ps.named = nil
	ps.bytes = 0
}

// open creates the portal with the given name, replacing any existing one. values is nil if the parameter values are not
// known.
func (ps *portals) open(name []byte, source *prepared, values []byte) *portal {
	p := &ps.unnamed
	if len(name) > 0 {
		ps.close(name)
		p = new(portal)
		if len(ps.named) >= maxPortals {
			return p
		}
		if ps.named == nil {
			ps.named = map[string]*portal{}
		}
		ps.named[string(name)] = p
		if ps.bytes+len(values) > maxPortalBytes {
			values = nil
		}
		ps.bytes += len(values)
	}
	p.edition++
	p.prepared = source
	p.values = append(p.values[:0], values...)
	p.started = track.Portal{}
	return p
}

// bind records a Bind message.
func (s *Session) bind(m clientMessage) {
	fields := wire.Read(m.body)
	name := fields.Text()
	source := s.prepared.find(fields.Text())
	var values []byte
	if m.whole && (len(name) == 0 || s.affords(m.size)) {
		values = fields.Rest()
	}
	r := s.push(wire.Bind)
	r.portal = s.portals.open(name, source, values)
	r.edition = r.portal.edition
	s.prepared.unexecuted = source
	s.prepared.latest = source
}

// read returns a portal's parameters, in borrowed memory, and notes the formats of its result.
func (p *portal) read(sc *scratch, schema *planner.Schema) []planner.Parameter {
	fields := wire.Read(p.values)
	formats := fields.Formats()
	count := fields.Uint16()
	sc.parameters = sc.parameters[:0]
	for i := 0; i < count && !fields.Short(); i++ {
		data := fields.Value()
		sc.parameters = append(sc.parameters, planner.Parameter{Datum: keys.Datum{Data: data, Null: data == nil, Binary: formats.Binary(i)}})
		p.prepared.declare(&sc.parameters[i], i, schema)
	}
	p.formats = resultFormats(fields.Formats())
	if fields.Short() {
		p.formats = planner.ResultFormats{Unknown: true}
		return nil
	}
	return sc.parameters
}

func resultFormats(codes wire.FormatCodes) planner.ResultFormats {
	if codes.Len() <= 1 {
		return planner.ResultFormats{All: codes.Binary(0)}
	}
	formats := planner.ResultFormats{Listed: true}
	for i := range min(codes.Len(), planner.MaxListedFormats) {
		if codes.Binary(i) {
			formats.Columns |= 1 << i
		}
	}
	return formats
}
