package planner

import (
	"strings"

	"pglockorder/internal/sql/keys"
	"pglockorder/internal/sql/lexer"
	"pglockorder/policy/lock"
)

// A Parameter is one value given to a prepared statement.
type Parameter struct {
	keys.Datum
	Typed   bool // Datum.As is its declared type
	Unknown bool
}

// Args holds what one execution of a plan takes its values from.
type Args struct {
	Statement  *lexer.Statement
	Parameters []Parameter
	Settings   keys.TextSettings

	Deferring     bool // SET CONSTRAINTS ... DEFERRED is in force
	NoForeignKeys bool // session_replication_role is replica
	WantFilter    bool
	Held          *lock.Ledger // the locks that the transaction holds; may be nil
}

// datum reads one value of a source. The value is taken to be of the given kind, unless a cast, the parameter's declared type
// or the form of the literal gives it another.
func (b *Binder) datum(v lexer.Value, s source, kind keys.TypeKind) (d keys.Datum, ok bool) {
	a := b.args
	d.As = kind
	if s.casts != 0 {
		d.As = s.first
	}
	switch v.Kind {
	case lexer.Null:
		d.Null = true
		ok = true
	case lexer.Default:
		d.Null = true
		ok = s.startsNull
	case lexer.Parameter:
		n := a.Statement.Parameter(v)
		if n < 1 || n > len(a.Parameters) || a.Parameters[n-1].Unknown {
			return d, false
		}
		p := &a.Parameters[n-1]
		d.Data = p.Data
		d.Binary = p.Binary
		d.Null = p.Null
		ok = true
		if p.Typed {
			d.As = p.As
		}
	default:
		d.Data, ok = a.Statement.Literal(v, &b.unescaped)
		switch v.Kind {
		case lexer.Number:
			d.As = keys.Numeric
		case lexer.True, lexer.False:
			d.As = keys.Boolean
		}
	}
	return s.rounded(d, kind, ok)
}

// constant reads a source that is a literal of a body.
func (b *Binder) constant(s source, kind keys.TypeKind) (keys.Datum, bool) {
	d := b.constants[firstConstant-s.slot].Datum
	if d.As == keys.Unreadable {
		d.As = kind
		if s.casts != 0 {
			d.As = s.first
		}
	}
	return s.rounded(d, kind, true)
}

// rounded handles a numeric value that is cast to an integer and then used with a numeric column, as in price = 1.5::int. It
// marks the value as an integer, so that a value which the cast would round counts as unknown.
func (s source) rounded(d keys.Datum, kind keys.TypeKind, ok bool) (keys.Datum, bool) {
	if s.casts&(1<<keys.Integer) != 0 && d.As == keys.Numeric && kind == keys.Numeric {
		d.As = keys.Integer
		ok = ok && !d.Binary // the cast may round
	}
	return d, ok
}

func (s source) keeps(kind keys.TypeKind) bool {
	for casts, k := s.casts, keys.Unreadable; casts != 0; casts, k = casts>>1, k+1 {
		if casts&1 != 0 && !kind.Accepts(k) {
			return false
		}
	}
	return s.slot != noSlot
}

// scalar reads a source that has one value.
func (b *Binder) scalar(s source, kind keys.TypeKind) (keys.Datum, bool) {
	if s.slot <= firstConstant {
		return b.constant(s, kind)
	}
	if s.slot == noSlot || b.args.Statement.Slots[s.slot].Count != 1 {
		return keys.Datum{}, false
	}
	return b.datum(b.args.Statement.First(s.slot), s, kind)
}

// encoded reads a source that has one value, as a key of that kind. The result is valid until the next Bind.
func (b *Binder) encoded(s source, kind keys.TypeKind) (value []byte, ok bool) {
	start := len(b.cells)
	if d, known := b.scalar(s, kind); known {
		b.cells, ok = b.args.Settings.Append(b.cells, keys.Type{Kind: kind}, d)
	}
	return b.cells[start:], ok
}

// text reads a source that has one value, as text.
func (b *Binder) text(s source) (string, bool) {
	d, ok := b.scalar(s, keys.Text)
	if !ok || d.Null || !d.Binary || d.As == keys.Text {
		return string(d.Data), ok && !d.Null
	}
	value, ok := b.encoded(s, d.As)
	return strings.Join(keys.Format(value), ""), ok
}

// Forward appends the arguments of EXECUTE name(...), as parameters for the prepared statement.
func (b *Binder) Forward(out []Parameter, p *Plan, args *Args) []Parameter {
	b.args = args
	for _, s := range p.arguments {
		// A value that is still Unreadable has no type of its own, so the prepared statement's parameter type applies.
		d, ok := b.scalar(s, keys.Unreadable)
		typed := d.As != keys.Unreadable
		out = append(out, Parameter{Datum: d, Typed: typed, Unknown: !ok || s.casts != 0 && !s.keeps(d.As)})
	}
	return out
}

// appendSettings appends the effect of each set_config of a plan.
func (b *Binder) appendSettings(out []lexer.Setting, p *Plan) []lexer.Setting {
	for _, call := range p.settings {
		name, named := b.text(call.name)
		value, known := b.text(call.value)
		if named {
			out = append(out, lexer.Setting{Name: strings.ToLower(name), Value: value, Local: b.isTrue(call.isLocal), Unknown: !known})
		}
	}
	return out
}

func (b *Binder) isTrue(s source) bool {
	value, ok := b.encoded(s, keys.Boolean)
	return ok && value[1] == 1
}
