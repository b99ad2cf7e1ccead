package keys

import (
	"bytes"
	"encoding/binary"
	"strconv"
)

// maxDigits bounds the significant digits of a numeric key.
const maxDigits = 1000

// A decimal is 0.digits times ten to the power of exponent. Its digits have no zeros at either end.
type decimal struct {
	negative bool
	digits   []byte
	exponent int
}

// The sign classes of an encoded numeric.
const (
	signNegative = iota
	signZero
	signPositive
)

func appendNumber(out []byte, kind, as TypeKind, data []byte, isBinary bool) ([]byte, bool) {
	var room [48]byte
	var d decimal
	var ok bool
	if isBinary && as == Numeric {
		d, ok = binaryDecimal(room[:0], data)
	} else {
		n, isInt := readInt(data, isBinary)
		if isInt && kind == Integer {
			return appendInt(out, n), true
		}
		if isInt {
			var text [20]byte
			d, ok = textDecimal(room[:0], strconv.AppendInt(text[:0], n, 10))
		} else if !isBinary && as != Integer {
			d, ok = textDecimal(room[:0], data)
		}
	}
	if !ok || len(d.digits) > maxDigits {
		return out, false
	}
	if kind == Integer {
		n, whole := d.integer()
		return appendInt(out, n), whole
	}
	return d.append(out), true
}

func readInt(data []byte, isBinary bool) (int64, bool) {
	if isBinary {
		switch len(data) {
		case 2:
			return int64(int16(binary.BigEndian.Uint16(data))), true
		case 4:
			return int64(int32(binary.BigEndian.Uint32(data))), true
		case 8:
			return int64(binary.BigEndian.Uint64(data)), true
		}
		return 0, false
	}
	if n, ok := plainInteger(data); ok {
		return n, true
	}
	data = bytes.TrimSpace(data)
	if len(data) > 20 || bytes.IndexByte(data, '.') >= 0 {
		return 0, false
	}
	n, err := strconv.ParseInt(string(data), 10, 64)
	return n, err == nil
}

// plainInteger reads what nearly every key is: digits alone, too few to overflow.
func plainInteger(text []byte) (n int64, ok bool) {
	const mostDigits = 18
	for _, c := range text {
		if c < '0' || c > '9' {
			return 0, false
		}
		n = 10*n + int64(c-'0')
	}
	return n, len(text) > 0 && len(text) <= mostDigits
}

func textDecimal(room, text []byte) (decimal, bool) {
	d := decimal{digits: room}
	text = bytes.TrimSpace(text)
	if len(text) > 0 && (text[0] == '-' || text[0] == '+') {
		d.negative = text[0] == '-'
		text = text[1:]
	}
	if i := bytes.IndexAny(text, "eE"); i >= 0 {
		power, err := strconv.ParseInt(string(text[i+1:]), 10, 16)
		if err != nil {
			return d, false
		}
		d.exponent = int(power)
		text = text[:i]
	}
	whole, fraction, _ := bytes.Cut(text, []byte("."))
	if len(text) > 2*maxDigits {
		return d, false
	}
	d.digits = append(append(d.digits, whole...), fraction...)
	for _, c := range d.digits {
		if c < '0' || c > '9' {
			return d, false
		}
	}
	d.exponent += len(whole)
	return d.trimmed(), len(d.digits) > 0
}

func binaryDecimal(room, data []byte) (decimal, bool) {
	const header, negative = 8, 0x4000
	if len(data) < header || len(data) > maxDigits || len(data) != header+2*int(binary.BigEndian.Uint16(data)) {
		return decimal{}, false
	}
	sign := binary.BigEndian.Uint16(data[4:])
	d := decimal{negative: sign == negative, digits: room, exponent: 4 * (int(int16(binary.BigEndian.Uint16(data[2:]))) + 1)}
	for data = data[header:]; len(data) > 0; data = data[2:] {
		n := binary.BigEndian.Uint16(data)
		if n > 9999 {
			return d, false
		}
		d.digits = append(d.digits, '0'+byte(n/1000), '0'+byte(n/100%10), '0'+byte(n/10%10), '0'+byte(n%10))
	}
	return d.trimmed(), sign == 0 || sign == negative
}

func (d decimal) trimmed() decimal {
	significant := bytes.TrimLeft(d.digits, "0")
	d.exponent -= len(d.digits) - len(significant)
	d.digits = bytes.TrimRight(significant, "0")
	return d
}

func (d decimal) integer() (int64, bool) {
	if len(d.digits) == 0 {
		return 0, true
	}
	if d.exponent < len(d.digits) || d.exponent > 19 {
		return 0, false
	}
	var room [24]byte
	n, err := strconv.ParseInt(string(d.format(room[:0])), 10, 64)
	return n, err == nil
}

func (d decimal) append(out []byte) []byte {
	if len(d.digits) == 0 {
		return append(out, signZero)
	}
	out = append(out, signPositive)
	start := len(out)
	out = append(append(appendInt(out, int64(d.exponent)), d.digits...), 0)
	if d.negative {
		out[start-1] = signNegative
		Invert(out[start:])
	}
	return out
}

func (d decimal) format(out []byte) []byte {
	if len(d.digits) == 0 {
		return append(out, '0')
	}
	if d.negative {
		out = append(out, '-')
	}
	if d.exponent <= 0 {
		out = append(out, '0')
	}
	for i := min(0, d.exponent); i < max(len(d.digits), d.exponent); i++ {
		if i == d.exponent {
			out = append(out, '.')
		}
		if i >= 0 && i < len(d.digits) {
			out = append(out, d.digits[i])
		} else {
			out = append(out, '0')
		}
	}
	return out
}
