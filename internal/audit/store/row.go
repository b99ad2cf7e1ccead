package store

import (
	"encoding"
	"time"
)

// A row is an edge as the state file holds it: a list of numbers, in which each string is an index into the file's
// dictionary. That takes a fifth of the space of a JSON object, which matters because the file is written every few seconds.
// The same method, walk, both reads and writes a row.
type row struct {
	numbers    []int64
	dictionary []string
	places     map[string]int // each word's index in dictionary, when writing; nil when reading
	broken     bool
}

// walk reads or writes each field of an edge in turn, and so defines the layout of a row. Changing it needs a new format
// version, and a conversion in package migrate.
func (r *row) walk(e *Edge) {
	r.word(&e.Database)
	for _, end := range [...]*End{&e.Held, &e.Wants} {
		r.word(&end.Table)
		r.text(&end.Mode)
		r.text(&end.Origin)
		number(r, &end.Row)
	}
	r.word((*string)(&e.Direction))
	r.word(&e.Key)
	number(r, &e.Column)
	r.text(&e.Already)
	r.flag(&e.Migration)
	list(r, &e.Gates, MaxGates, func(g *Gate) {
		r.word(&g.Table)
		r.text(&g.Mode)
		number(r, &g.Row)
		r.flag(&g.Owner)
		r.flag(&g.Deliberate)
		r.flag(&g.Unsure)
	})
	number(r, &e.Count)
	r.time(&e.First)
	r.time(&e.Last)
	list(r, &e.Applications, maxNamed, r.word)
	list(r, &e.Uses, maxUses, func(u *Use) {
		r.id(&u.Held)
		r.id(&u.Wants)
		r.id(&u.Fingerprint)
		number(r, &u.Count)
		r.id(&u.Transaction)
	})
	r.id(&e.Statement)
	number(r, &e.Traits)
	number(r, &e.Pair)
	number(r, &e.HeldCondition)
	number(r, &e.WantsCondition)
	number(r, &e.Held.Through)
	number(r, &e.Wants.Through)
	known := len(e.Uses)
	number(r, &known) // rows from before format version 3 have none
	for i := range min(known, len(e.Uses)) {
		r.id(&e.Uses[i].HeldFingerprint)
	}
}

// write makes the row of an edge, and adds its new words to the dictionary.
func (r *row) write(e *Edge) {
	r.numbers = r.numbers[:0]
	r.walk(e)
}

// read fills in an edge from some numbers, and reports whether they make sense.
func (r *row) read(numbers []int64, e *Edge) bool {
	r.numbers = numbers
	r.broken = false
	r.walk(e)
	return !r.broken && len(r.numbers) == 0 && len(e.Uses) > 0
}

func (r *row) writing() bool { return r.places != nil }

func number[N ~int | ~int64 | ~uint16 | ~uint32](r *row, n *N) {
	switch {
	case r.writing():
		r.numbers = append(r.numbers, int64(*n))
	case len(r.numbers) == 0 || r.numbers[0] < 0:
		r.broken = true
	default:
		*n = N(r.numbers[0])
		r.numbers = r.numbers[1:]
	}
}

func list[T any](r *row, items *[]T, most int, item func(*T)) {
	length := len(*items)
	number(r, &length)
	if length > most {
		r.broken = true
	} else if !r.writing() {
		*items = make([]T, length)
	}
	for i := range *items {
		item(&(*items)[i])
	}
}

func (r *row) word(word *string) {
	place, known := r.places[*word]
	if r.writing() && !known {
		place = r.add(*word)
	}
	number(r, &place)
	if place < len(r.dictionary) {
		*word = r.dictionary[place]
	} else {
		r.broken = true
	}
}

// text reads or writes a lock mode or an origin. These are stored by name, so that the Go constants can be renumbered.
func (r *row) text(value interface {
	encoding.TextMarshaler
	encoding.TextUnmarshaler
}) {
	var place int
	if r.writing() {
		spelled, _ := value.MarshalText() // these types cannot fail
		var known bool
		place, known = r.places[string(spelled)]
		if !known {
			place = r.add(string(spelled))
		}
	}
	number(r, &place)
	r.broken = r.broken || !r.writing() && (place >= len(r.dictionary) || value.UnmarshalText([]byte(r.dictionary[place])) != nil)
}

func (r *row) add(word string) int {
	r.places[word] = len(r.dictionary)
	r.dictionary = append(r.dictionary, word)
	return len(r.dictionary) - 1
}

// id reads or writes a 64-bit id as two 32-bit numbers, because many JSON tools round larger integers.
func (r *row) id(id *TextID) {
	high := int64(*id >> 32)
	low := int64(uint32(*id))
	number(r, &high)
	number(r, &low)
	*id = TextID(high)<<32 | TextID(uint32(low))
}

func (r *row) flag(set *bool) {
	n := 0
	if *set {
		n = 1
	}
	number(r, &n)
	*set = n != 0
}

func (r *row) time(t *time.Time) {
	const latest = 1 << 37 // JSON cannot spell a year past 9999
	seconds := t.Unix()
	number(r, &seconds)
	*t = time.Unix(seconds, 0).UTC()
	r.broken = r.broken || seconds > latest
}
