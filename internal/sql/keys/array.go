package keys

import (
	"bytes"
	"encoding/binary"
)

// An Array walks the elements of a one-dimensional array.
type Array struct {
	rest   []byte
	binary bool
	as     TypeKind
	bad    bool
}

// Elements starts a walk over the array d.
func Elements(d Datum) Array {
	a := Array{binary: d.Binary, as: d.As}
	const empty, oneDimension = 12, 20
	switch text := bytes.TrimSpace(d.Data); {
	case d.Null:
	case !d.Binary && len(text) >= 2 && text[0] == '{' && text[len(text)-1] == '}':
		a.rest = bytes.TrimSpace(text[1 : len(text)-1])
	case d.Binary && len(d.Data) >= oneDimension && binary.BigEndian.Uint32(d.Data) == 1:
		a.rest = d.Data[oneDimension:]
	default:
		a.bad = !d.Binary || len(d.Data) != empty
	}
	return a
}

// Complete reports whether the whole array was read.
func (a *Array) Complete() bool { return !a.bad && len(a.rest) == 0 }

// Next returns the next element.
func (a *Array) Next() (Datum, bool) {
	if a.bad || len(a.rest) == 0 {
		return Datum{}, false
	}
	d := Datum{Binary: a.binary, As: a.as}
	if a.binary {
		a.nextBinary(&d)
	} else {
		a.nextText(&d)
	}
	return d, !a.bad
}

func (a *Array) nextBinary(d *Datum) {
	a.bad = len(a.rest) < 4
	if a.bad {
		return
	}
	size := int(int32(binary.BigEndian.Uint32(a.rest)))
	a.rest = a.rest[4:]
	d.Null = size < 0
	a.bad = size > len(a.rest)
	if !d.Null && !a.bad {
		d.Data = a.rest[:size]
		a.rest = a.rest[size:]
	}
}

func (a *Array) nextText(d *Datum) {
	if a.rest[0] != '"' {
		item, rest, _ := bytes.Cut(a.rest, []byte(","))
		d.Data = bytes.TrimSpace(item)
		a.rest = bytes.TrimSpace(rest)
		d.Null = bytes.EqualFold(d.Data, []byte("null"))
		a.bad = len(d.Data) == 0 || bytes.ContainsAny(d.Data, `{}"\`)
		return
	}
	var unescaped []byte
	start := 1
	for i := 1; i < len(a.rest); i++ {
		switch a.rest[i] {
		case '\\':
			unescaped = append(unescaped, a.rest[start:i]...)
			i++
			start = i
		case '"':
			d.Data = a.rest[start:i]
			if start > 1 {
				d.Data = append(unescaped, d.Data...)
			}
			rest, more := bytes.CutPrefix(bytes.TrimSpace(a.rest[i+1:]), []byte(","))
			a.rest = bytes.TrimSpace(rest)
			a.bad = !more && len(rest) > 0
			return
		}
	}
	a.bad = true
}
