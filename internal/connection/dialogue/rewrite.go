package dialogue

import (
	"strconv"
	"unicode/utf8"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/wire"
	"pglockorder/wire/message"
)

// A Rewrite is a client's Query with statements of the proxy's put in front of some of its own.
type Rewrite struct {
	text   []byte // the new Query so far
	rest   []byte // the part not yet copied of the client's Query
	offset int    // of rest in the client's Query

	// An error's Position counts characters, so the fields below do too, unless countBytes is set.
	countBytes bool
	skipped    int // length of the client's Query before the part that is sent
	written    int
	insertions []insertion
}

type insertion struct{ start, length int }

// NewRewrite starts a rewrite of sql[from:]. sql must stay unchanged until Query is called.
func NewRewrite(sql []byte, from int, encoding message.Encoding) *Rewrite {
	r := &Rewrite{rest: sql[from:], offset: from, countBytes: encoding.CountsBytes()}
	r.skipped = r.count(sql[:from])
	return r
}

func (r *Rewrite) count(text []byte) int {
	if r.countBytes {
		return len(text)
	}
	return utf8.RuneCount(text)
}

// Insert puts a statement, in ASCII, before the one that starts at an offset. Offsets must not decrease between calls.
func (r *Rewrite) Insert(at int, sql string) {
	kept := r.rest[:at-r.offset]
	r.text = append(r.text, kept...)
	r.written += r.count(kept)
	r.rest = r.rest[len(kept):]
	r.offset = at

	sql += "; "
	r.text = append(r.text, sql...)
	r.insertions = append(r.insertions, insertion{start: r.written, length: len(sql)})
	r.written += len(sql)
}

// Query returns the message to send, and lets go of the text.
func (r *Rewrite) Query() *pgproto3.Query {
	query := &pgproto3.Query{String: string(r.text) + string(r.rest)}
	r.text = nil
	r.rest = nil
	return query
}

// RestorePosition makes an error's position refer to the Query that the client sent.
func (r *Rewrite) RestorePosition(failure *wire.ErrorFields) {
	position, err := strconv.Atoi(failure.Get(wire.Position))
	if err != nil {
		return
	}
	original := position + r.skipped
	for _, in := range r.insertions {
		before := min(in.length, position-1-in.start) // how much of it lies before the position
		original -= max(0, before)
	}
	failure.Set(wire.Position, strconv.Itoa(original))
}
