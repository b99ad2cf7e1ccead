package keys

import (
	"bytes"
	"math"
	"time"
)

const (
	epoch         = 946684800 // PostgreSQL counts from 2000-01-01
	secondsPerDay = 86400
	microseconds  = 1_000_000
)

// moment reads a date as days, or a timestamp as microseconds, since the epoch. Of the text forms only
// ISO 8601 is read, since it means the same under every DateStyle.
func (s TextSettings) moment(kind TypeKind, data []byte, isBinary bool) (int64, bool) {
	if isBinary {
		n, ok := readInt(data, true)
		if kind != Date {
			return n, len(data) == 8
		}
		if n == math.MaxInt32 || n == math.MinInt32 {
			n = n>>63 ^ math.MaxInt64
		}
		return n, ok && len(data) == 4
	}
	text := cursor(bytes.TrimSpace(data))
	switch string(text) {
	case "infinity":
		return math.MaxInt64, true
	case "-infinity":
		return math.MinInt64, true
	}
	day, ok := text.date()
	if !ok {
		return 0, false
	}
	clock, ok := text.clock()
	offset, zoned, valid := text.offset()
	if !ok || !valid || len(text) > 0 {
		return 0, false
	}
	switch {
	case kind == Date:
		return (day - epoch) / secondsPerDay, true
	case kind == Timestamp:
		offset = 0
	case !zoned:
		offset, ok = s.zoneOffset(day + clock/microseconds)
		if !ok {
			return 0, false
		}
	}
	return (day-epoch-offset)*microseconds + clock, true
}

// zoneOffset returns the session time zone's offset from UTC, in seconds, at a local time. It reports false if the zone is
// unknown, or within a day of a clock change, where a local time may be ambiguous.
func (s TextSettings) zoneOffset(local int64) (int64, bool) {
	if s.Zone == nil {
		return 0, false
	}
	_, before := time.Unix(local-secondsPerDay, 0).In(s.Zone).Zone()
	_, after := time.Unix(local+secondsPerDay, 0).In(s.Zone).Zone()
	return int64(before), before == after
}

type cursor []byte

func (c *cursor) take(set string) bool {
	if len(*c) == 0 || bytes.IndexByte([]byte(set), (*c)[0]) < 0 {
		return false
	}
	*c = (*c)[1:]
	return true
}

// number reads up to most digits.
func (c *cursor) number(most int) (n int64, size int) {
	for ; size < most && len(*c) > 0 && (*c)[0] >= '0' && (*c)[0] <= '9'; size++ {
		n = n*10 + int64((*c)[0]-'0')
		*c = (*c)[1:]
	}
	return n, size
}

func (c *cursor) date() (unix int64, ok bool) {
	year, width := c.number(4)
	ok = width == 4 && year > 0 && c.take("-")
	month, _ := c.number(2)
	ok = ok && c.take("-")
	day, _ := c.number(2)
	t := time.Date(int(year), time.Month(month), int(day), 0, 0, 0, 0, time.UTC)
	return t.Unix(), ok && int64(t.Month()) == month && int64(t.Day()) == day
}

func (c *cursor) clock() (micros int64, ok bool) {
	if rest := *c; !rest.take(" Tt") || !rest.take("0123456789") {
		return 0, true
	}
	*c = (*c)[1:]
	hour, _ := c.number(2)
	ok = c.take(":")
	minute, width := c.number(2)
	var second, fraction int64
	if c.take(":") {
		second, _ = c.number(2)
		if c.take(".") {
			var size int
			for fraction, size = c.number(6); size < 6; size++ {
				fraction *= 10
			}
			// The server rounds further digits through a float, so only zeros are safe.
			*c = bytes.TrimLeft(*c, "0")
		}
	}
	return ((hour*60+minute)*60+second)*microseconds + fraction, ok && width > 0 && hour < 24 && minute < 60 && second < 60
}

func (c *cursor) offset() (seconds int64, zoned, ok bool) {
	c.take(" ")
	if string(*c) == "Z" || string(*c) == "z" || string(*c) == "UTC" {
		*c = nil
		return 0, true, true
	}
	negative := len(*c) > 0 && (*c)[0] == '-'
	if !c.take("+-") {
		return 0, false, true
	}
	hours, width := c.number(2)
	colon := c.take(":")
	minutes, minuteWidth := c.number(2)
	if c.take(":") {
		seconds, _ = c.number(2)
	}
	seconds += (hours*60 + minutes) * 60
	if negative {
		seconds = -seconds
	}
	return seconds, true, width > 0 && (colon || minuteWidth != 1)
}
