package keyvalue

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

// Format spells each column of an encoded key as PostgreSQL would.
func Format(key []byte) []string {
	var columns []string
	for key = slices.Clone(key); len(key) > 0; {
		descending := key[0] >= 0x80
		if descending {
			Invert(key)
		}
		var text string
		if text, key = formatColumn(key); descending {
			Invert(key)
		}
		columns = append(columns, text)
	}
	return columns
}

// Int returns the value of an encoded integer column.
func Int(encoded []byte) int64 { return takeInt(encoded[1:]) }

func takeInt(data []byte) int64 { return int64(binary.BigEndian.Uint64(data) ^ 1<<63) }

func takeText(data []byte) (text, rest []byte) {
	for {
		before, after, _ := bytes.Cut(data, []byte{0})
		if text = append(text, before...); after[0] == 0 {
			return text, after[1:]
		}
		text, data = append(text, 0), after[1:]
	}
}

func formatColumn(key []byte) (string, []byte) {
	kind, data := Kind(key[0]), key[1:]
	switch kind {
	case Integer:
		return strconv.FormatInt(takeInt(data), 10), data[8:]
	case Numeric:
		return formatNumeric(data)
	case Enum:
		data = data[8:]
		fallthrough
	case Text:
		text, rest := takeText(data)
		return string(text), rest
	case Bytes:
		raw, rest := takeText(data)
		return `\x` + hex.EncodeToString(raw), rest
	case UUID:
		return fmt.Sprintf("%x-%x-%x-%x-%x", data[:4], data[4:6], data[6:8], data[8:10], data[10:16]), data[16:]
	case Boolean:
		return strconv.FormatBool(data[0] == 1), data[1:]
	case array:
		var items []string
		for data[0] != 0 {
			var item string
			item, data = formatColumn(data)
			items = append(items, item)
		}
		return "{" + strings.Join(items, ",") + "}", data[1:]
	}
	return formatMoment(kind, takeInt(data)), data[8:]
}

func formatNumeric(data []byte) (string, []byte) {
	if data[0] == signZero {
		return "0", data[1:]
	}
	d := decimal{negative: data[0] == signNegative}
	body := slices.Clone(data[1:])
	if d.negative {
		Invert(body)
	}
	d.exponent = int(takeInt(body))
	d.digits, _, _ = bytes.Cut(body[8:], []byte{0})
	return string(d.format(nil)), data[1+8+len(d.digits)+1:]
}

func formatMoment(kind Kind, n int64) string {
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

// Difference finds where two encoded keys part: the column, and the offset of the first byte that differs.
// Past a numeric or an array it does not count columns further.
func Difference(a, b []byte) (column, offset int) {
	for offset < len(a) && offset < len(b) && a[offset] == b[offset] {
		offset++
	}
	for start := 0; start < offset; column++ {
		size := columnSize(a[start:])
		if start += size; size == 0 || start > offset {
			break
		}
	}
	return column, offset
}

func columnSize(key []byte) int {
	kind, end := Kind(key[0]), []byte{0, 0}
	if kind >= 0x80 {
		kind, end = ^kind, []byte{0xff, 0xff}
	}
	switch kind {
	case Integer, Date, Timestamp, Instant:
		return 1 + 8
	case UUID:
		return 1 + 16
	case Boolean:
		return 1 + 1
	case Enum:
		return 9 + bytes.Index(key[9:], end) + len(end)
	case Text, Bytes:
		return bytes.Index(key, end) + len(end)
	}
	return 0
}
