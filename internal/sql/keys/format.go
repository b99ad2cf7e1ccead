package keys

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Format spells each column of an encoded key as PostgreSQL would. It returns nil for bytes that are no key.
func Format(key []byte) []string {
	var columns []string
	for d := (decoder{rest: slices.Clone(key)}); len(d.rest) > 0; {
		descending := d.rest[0] >= 0x80
		if descending {
			Invert(d.rest)
		}
		columns = append(columns, d.column(true))
		if d.bad || len(columns) > maxColumns {
			return nil
		}
		if descending {
			Invert(d.rest)
		}
	}
	return columns
}

// Limits that no real key reaches.
const (
	maxColumns  = 1600
	maxExponent = 1 << 18
	maxSpelled  = 4 << 20 // bytes of one array
)

// Int returns the value of an encoded integer column.
func Int(encoded []byte) int64 { return takeInt(encoded[1:]) }

func takeInt(data []byte) int64 { return int64(binary.BigEndian.Uint64(data) ^ 1<<63) }

// A decoder reads encoded columns. Once they turn out to be malformed, it reads zeros.
type decoder struct {
	rest []byte
	bad  bool
}

func (d *decoder) take(size int) []byte {
	d.bad = d.bad || size > len(d.rest)
	if d.bad {
		return make([]byte, size)
	}
	taken := d.rest[:size]
	d.rest = d.rest[size:]
	return taken
}

// until takes the bytes up to a terminator, and drops that.
func (d *decoder) until(terminator byte) []byte {
	before, after, found := bytes.Cut(d.rest, []byte{terminator})
	d.rest = after
	d.bad = d.bad || !found
	return before
}

func (d *decoder) text() []byte {
	text := slices.Clone(d.until(0))
	for d.take(1)[0] != 0 {
		text = append(append(text, 0), d.until(0)...)
	}
	return text
}

func (d *decoder) column(outermost bool) string {
	switch kind := TypeKind(d.take(1)[0]); {
	case kind == Integer:
		return strconv.FormatInt(takeInt(d.take(8)), 10)
	case kind == Numeric:
		return d.numeric()
	case kind == Enum:
		d.take(8)
		return string(d.text())
	case kind == Text:
		return string(d.text())
	case kind == Bytes:
		return `\x` + hex.EncodeToString(d.text())
	case kind == UUID:
		return fmt.Sprintf("%x-%x-%x-%x-%x", d.take(4), d.take(2), d.take(2), d.take(2), d.take(6))
	case kind == Boolean:
		return strconv.FormatBool(d.take(1)[0] == 1)
	case kind == Date || kind == Timestamp || kind == Instant:
		return formatMoment(kind, takeInt(d.take(8)))
	case kind == array && outermost:
		var items []string
		for size := 0; !d.bad && !bytes.HasPrefix(d.rest, []byte{0}); {
			items = append(items, d.column(false))
			size += len(items[len(items)-1])
			d.bad = d.bad || size > maxSpelled
		}
		d.take(1)
		return "{" + strings.Join(items, ",") + "}"
	}
	d.bad = true
	return ""
}

func (d *decoder) numeric() string {
	sign, mask := d.take(1)[0], byte(0)
	if sign == signZero {
		return "0"
	}
	if sign == signNegative {
		mask = 0xff
	}
	body := slices.Concat(d.take(8), d.until(mask))
	if sign == signNegative {
		Invert(body)
	}
	exponent := takeInt(body)
	d.bad = d.bad || exponent < -maxExponent || exponent > maxExponent
	if d.bad {
		return ""
	}
	return string(decimal{negative: sign == signNegative, digits: body[8:], exponent: int(exponent)}.format(nil))
}

func formatMoment(kind TypeKind, n int64) string {
	switch {
	case n == math.MaxInt64:
		return "infinity"
	case n == math.MinInt64:
		return "-infinity"
	case kind == Date:
		return time.Unix(epoch+n*secondsPerDay, 0).UTC().Format(time.DateOnly)
	}
	text := time.Unix(epoch+n/microseconds, n%microseconds*1000).UTC().Format("2006-01-02 15:04:05.999999")
	if kind == Instant {
		text += "+00"
	}
	return text
}

// Difference finds where two encoded keys first differ: the column, and the offset of the byte. It cannot skip over a numeric
// or an array, so a difference after such a column is reported as being in it.
func Difference(a, b []byte) (column, offset int) {
	for offset < len(a) && offset < len(b) && a[offset] == b[offset] {
		offset++
	}
	for start := 0; start < offset; column++ {
		size := columnSize(a[start:])
		start += size
		if size == 0 || start > offset {
			break
		}
	}
	return column, offset
}

func columnSize(key []byte) int {
	kind, end := TypeKind(key[0]), []byte{0, 0}
	if kind >= 0x80 {
		kind = ^kind
		end = []byte{0xff, 0xff}
	}
	switch kind {
	case Integer, Date, Timestamp, Instant:
		return 1 + 8
	case UUID:
		return 1 + 16
	case Boolean:
		return 1 + 1
	case Enum:
		return 9 + bytes.Index(key[min(9, len(key)):], end) + len(end)
	case Text, Bytes:
		return bytes.Index(key, end) + len(end)
	}
	return 0
}
