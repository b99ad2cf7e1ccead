package store

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	"pglockorder/internal/audit/migrate"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/lexer"
)

// Read decodes a state file. Its errors call the file "it", so the caller should put the file's name in front.
func Read(r io.Reader) (*State, error) {
	const remedy = "restore it, or move it away to start afresh"
	d := decoder{Decoder: json.NewDecoder(io.LimitReader(r, maxFileSize)), state: NewState()}
	d.state.Widen() // whatever was written must be read whole
	err := d.document()
	switch {
	case d.head.Format == formatName && d.head.Version > formatVersion:
		return nil, fmt.Errorf("it has format version %d, from a newer pglockorder; this one reads up to %d", d.head.Version, formatVersion)
	case err == nil && d.head.Format != formatName:
		return nil, errors.New("it is not a pglockorder state file")
	case d.head.Format != formatName:
		return nil, fmt.Errorf("it is not a pglockorder state file, or is damaged (%w); if it is one, %s", err, remedy)
	case err != nil || d.misfit != nil:
		return nil, fmt.Errorf("it is damaged (%w); %s", cmp.Or(err, d.misfit), remedy)
	case d.head.Version < 1 || hasNil(d.head.Applications) || hasNil(d.head.Kinds) || hasNil(d.head.Observations) || hasNil(d.head.Gaps) ||
		hasNil(d.head.Outlines) || hasNil(d.head.Proofs) || hasNil(d.head.Incidents):
		return nil, errors.New("it is damaged; " + remedy)
	}
	d.state.usedBytes = maxTextBytes // keeps Merge from dropping texts as unused while it loads them
	d.state.Merge(&d.head)
	d.state.usedBytes = d.state.textBytes
	return d.state, nil
}

// MayBeState tells the start of a state file, even a damaged one, from that of a log.
func MayBeState(start []byte) bool {
	isLog := func(key string) bool { return bytes.Contains(start, []byte(key)) }
	isJSON := bytes.HasPrefix(bytes.TrimSpace(start), []byte("{"))
	return isLog(formatName) || isJSON && !slices.ContainsFunc([]string{`"timestamp"`, `"textPayload"`, `"insertId"`, `"log"`}, isLog)
}

// A decoder reads one edge at a time, so that a large file needs little more memory than its state.
type decoder struct {
	*json.Decoder
	head    State // all but the edges
	state   *State
	row     row
	numbers numbers
	// misfit is the first value that has the wrong type or makes no sense. Reading goes on after it, because the file may
	// turn out to have a newer format version, which makes a better error message.
	misfit error
}

func (d *decoder) document() error {
	h := &d.head
	fields := map[json.Token]any{
		"format": &h.Format, "version": &h.Version, "coverage": &h.Coverage, "dropped": &h.Dropped, "limits": &h.Limits, "kinds": &h.Kinds, "wrappers": &h.Wrappers,
		"applications": &h.Applications, "observations": &h.Observations, "gaps": &h.Gaps, "tables": &h.Tables, "texts": &h.Texts,
		"order": &h.Order, "blind": &h.Blind, "fallen_gates": &h.Fallen, "outlines": &h.Outlines, "proofs": &h.Proofs, "incidents": &h.Incidents,
		"dictionary": &d.row.dictionary,
	}
	err := d.sequence('{', func() error {
		name, err := d.Token()
		switch {
		case err != nil:
			return err
		case name == "edges":
			return d.sequence('[', d.edge)
		case fields[name] == nil:
			return d.value(new(json.RawMessage))
		}
		return d.value(fields[name])
	})
	if _, end := d.Token(); err == nil && !errors.Is(end, io.EOF) {
		return errors.New("text follows its end")
	}
	return err
}

// sequence reads the items of an object or array.
func (d *decoder) sequence(opening json.Delim, item func() error) error {
	token, err := d.Token()
	if err == nil && token != opening {
		return fmt.Errorf("%s is missing", opening)
	}
	for err == nil && d.More() {
		err = item()
	}
	if err == nil {
		_, err = d.Token()
	}
	return err
}

func (d *decoder) value(into any) error {
	err := d.Decode(into)
	if _, misfit := errors.AsType[*json.UnmarshalTypeError](err); misfit {
		d.misfit = cmp.Or(d.misfit, err)
		err = nil
	}
	return err
}

func (d *decoder) edge() error {
	d.numbers = d.numbers[:0]
	if err := d.value(&d.numbers); err != nil {
		return err
	}
	upgraded, err := migrate.EdgeRow(d.head.Version, d.numbers, d.addShortForm)
	var e Edge
	switch {
	case err != nil || !d.row.read(upgraded, &e):
		d.misfit = cmp.Or(d.misfit, errors.New("an edge makes no sense"))
	case e.Column > strings.Count(e.Key, KeySeparator):
		// Skip an edge whose Column is past the end of its key. Files from the first release can have these, and there is no
		// way to tell which column was meant.
	default:
		d.state.AddEdge(&e)
	}
	return nil
}

// addShortForm stores the short form of the statement that has the given text id, and returns the short form's id.
func (d *decoder) addShortForm(statement uint64) uint64 {
	shortForm := lexer.ShortFormOf([]byte(d.head.Texts[TextID(statement)]), lexer.Dialect{})
	return uint64(d.state.AddText(event.ClipShortForm(shortForm)))
}

// numbers is one edge as the file holds it (see row). Decoding it without reflection halves the time that a large file
// takes.
type numbers []int64

func (list *numbers) UnmarshalJSON(text []byte) error {
	for item := range bytes.SplitSeq(bytes.TrimSuffix(bytes.TrimPrefix(text, []byte("[")), []byte("]")), []byte(",")) {
		n, err := strconv.ParseInt(string(bytes.TrimSpace(item)), 10, 64)
		if err != nil {
			n = -1 // no valid row has a negative number, so the edge is rejected
		}
		*list = append(*list, n)
	}
	return nil
}

func hasNil[K comparable, V any](m map[K]*V) bool {
	return slices.Contains(slices.Collect(maps.Values(m)), nil)
}
