package keys

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"strings"
)

// Append appends the encoding of d as a value of type t, or reports that d cannot be read.
// No encoding is a prefix of another, so the columns of a key can be concatenated.
func (s TextSettings) Append(out []byte, t Type, d Datum) ([]byte, bool) {
	if d.Null || !t.Kind.Accepts(d.As) {
		return out, false
	}
	start := len(out)
	out, ok := s.append(out, t, d)
	if !ok {
		out = out[:start]
	}
	return out, ok
}

func (s TextSettings) append(out []byte, t Type, d Datum) ([]byte, bool) {
	if t.Array {
		out = append(out, byte(array))
		elements := Elements(d)
		for element, more := elements.Next(); more; element, more = elements.Next() {
			var ok bool
			out, ok = s.Append(out, t.Element(), element)
			if !ok {
				return out, false
			}
		}
		return append(out, 0), elements.Complete()
	}
	out = append(out, byte(t.Kind))
	data := d.Data
	isBinary := d.Binary && d.As != Text
	switch t.Kind {
	case Integer, Numeric:
		return appendNumber(out, t.Kind, d.As, data, isBinary)
	case Text:
		if t.Padded {
			data = bytes.TrimRight(data, " ")
		}
		return appendText(out, data), s.readable(data)
	case Enum:
		position, ok := t.Labels[string(data)]
		return appendText(appendInt(out, position), data), ok && s.readable(data)
	case UUID:
		if isBinary {
			return append(out, data...), len(data) == 16
		}
		return appendUUID(out, data)
	case Bytes:
		if isBinary {
			return appendText(out, data), true
		}
		return s.appendBytea(out, data)
	case Boolean:
		return appendBool(out, data, isBinary)
	}
	moment, ok := s.moment(t.Kind, data, isBinary)
	return appendInt(out, moment), ok
}

// Invert makes an encoded column sort the other way.
func Invert(encoded []byte) {
	for i := range encoded {
		encoded[i] = ^encoded[i]
	}
}

func (s TextSettings) readable(text []byte) bool {
	return !s.ASCIIOnly || IsASCII(text)
}

// IsASCII reports whether text reads the same in every client encoding.
func IsASCII(text []byte) bool {
	for _, c := range text {
		if c >= 0x80 {
			return false
		}
	}
	return true
}

func appendInt(out []byte, n int64) []byte {
	return binary.BigEndian.AppendUint64(out, uint64(n)^1<<63)
}

// appendText ends text with 00 00, and writes a zero inside it as 00 FF.
func appendText(out, text []byte) []byte {
	for {
		before, after, found := bytes.Cut(text, []byte{0})
		out = append(out, before...)
		if !found {
			return append(out, 0, 0)
		}
		out = append(out, 0, 0xff)
		text = after
	}
}

func appendUUID(out, text []byte) ([]byte, bool) {
	if len(text) > 2 && text[0] == '{' && text[len(text)-1] == '}' {
		text = text[1 : len(text)-1]
	}
	for i := range 8 {
		if i > 0 {
			text = bytes.TrimPrefix(text, []byte("-"))
		}
		var err error
		if len(text) < 4 {
			return out, false
		}
		out, err = hex.AppendDecode(out, text[:4])
		if err != nil {
			return out, false
		}
		text = text[4:]
	}
	return out, len(text) == 0
}

func (s TextSettings) appendBytea(out, text []byte) ([]byte, bool) {
	var room [64]byte
	raw := room[:0]
	if digits, isHex := bytes.CutPrefix(text, []byte(`\x`)); isHex {
		raw, err := hex.AppendDecode(raw, digits)
		return appendText(out, raw), err == nil
	}
	octal := func(c byte) bool { return c >= '0' && c <= '7' }
	for i := 0; i < len(text); i++ {
		switch rest := text[i+1:]; {
		case text[i] != '\\':
			raw = append(raw, text[i])
		case len(rest) >= 1 && rest[0] == '\\':
			raw = append(raw, '\\')
			i++
		case len(rest) >= 3 && octal(rest[0]) && rest[0] <= '3' && octal(rest[1]) && octal(rest[2]):
			raw = append(raw, (rest[0]-'0')<<6|(rest[1]-'0')<<3|(rest[2]-'0'))
			i += 3
		default:
			return out, false
		}
	}
	return appendText(out, raw), s.readable(text)
}

func appendBool(out, data []byte, isBinary bool) ([]byte, bool) {
	if isBinary {
		if len(data) != 1 {
			return out, false
		}
		return append(out, min(data[0], 1)), true
	}
	text := bytes.TrimSpace(data)
	for value, spellings := range [...]string{"f false n no off 0", "t true y yes on 1"} {
		for spelling := range strings.SplitSeq(spellings, " ") {
			if len(text) == len(spelling) && strings.EqualFold(string(text), spelling) {
				return append(out, byte(value)), true
			}
		}
	}
	return out, false
}
