package lexer

import "slices"

// Limits on what is analysed. A statement past one is still split off and recognised by its keywords.
const (
	// MaxDepth bounds the depth of the syntax tree, in tokens. The parser recurses in C without a
	// check, and has to fit the 512 KB stacks of macOS.
	MaxDepth = 600
	// MaxShape bounds a statement's size once literals and repeated list items are taken out.
	MaxShape = 256 << 10
	// MaxValues bounds its literals and parameters.
	MaxValues = 1 << 20
)

// placeholder stands for a value in a shape. SQL cannot contain it.
const placeholder = 0

// A Flaw is a reason why a statement must not reach the parser.
type Flaw string

// The flaws.
const (
	Unterminated Flaw = "unterminated quote or comment"
	TooDeep      Flaw = "nested too deeply"
	TooLarge     Flaw = "too large"
)

// A Value is one literal or parameter of a statement.
type Value struct {
	start, end int32
	next       int32 // the value in the same place of the next list item
	Kind       TokenKind
}

// A Slot is one placeholder of a shape. It has several values if it is in a repeated list item.
type Slot struct {
	first, last int32
	Count       int32
}

// A Statement is one statement of a Query, reduced to a shape and the values taken out of it.
// It refers to the SQL it was scanned from, and Scan reuses its memory.
type Statement struct {
	Text       []byte // with the comments before and in it
	Start, End int    // of Text in the SQL
	Shape      []byte // lower-case tokens, each followed by a space
	Slots      []Slot
	Flaw       Flaw

	sql    []byte
	values []Value
	frames []frame
}

// Scan reads the statement that starts at offset from in sql and returns where the next one starts.
// Shape is empty if there were only comments.
func (s *Statement) Scan(sql []byte, from int, d Dialect) int {
	s.reset(sql, from)
	last := afterOther
	if from == 0 && s.skipOpening(d) {
		last = afterOpen
	}
	next := s.read(last, d)
	s.finish()
	return next
}

func (s *Statement) reset(sql []byte, from int) {
	s.sql = sql
	s.Flaw = ""
	s.Shape = s.Shape[:0]
	s.Slots = s.Slots[:0]
	s.values = s.values[:0]
	s.frames = append(s.frames[:0], frame{})
	s.Start = skip(sql, from, isSpace)
	s.End = s.Start
}

// read takes the tokens from End on, and returns where the next statement starts.
func (s *Statement) read(last after, d Dialect) int {
	sql, excess := s.sql, 0
	for i := s.End; ; {
		kind, start, stop := d.next(sql, i)
		if kind == end || kind == punctuation && sql[start] == ';' && s.endsHere() {
			return stop
		}
		s.End = stop
		i = stop
		switch {
		case kind == comment:
			continue
		case kind == broken:
			s.Flaw = Unterminated
			continue
		case len(s.frames) > MaxDepth:
			// Past the limit, brackets are only counted.
			s.Flaw = TooDeep
			if c := sql[start]; kind == punctuation && (c == '(' || c == '[') {
				excess++
				continue
			} else if excess > 0 {
				if kind == punctuation && (c == ')' || c == ']') {
					excess--
				}
				continue
			}
		}
		top := &s.frames[len(s.frames)-1]
		top.run++
		switch kind {
		case word:
			last = s.word(start, stop, last)
		case punctuation:
			last = s.punctuation(sql[start], last)
			if sql[start] == ',' && top.kind == itemList {
				i = s.foldPlainItems(top, i, d)
				s.End = i
			}
		case operator:
			signed := sql[start] == '-' && stop == start+1 && startsNumber(sql, stop)
			if signed && (last == afterOpen || last == afterOperator) {
				i = number(sql, stop)
				s.End = i
				s.value(Number, start, i)
				last = afterOther
				break
			}
			s.token(sql[start:stop])
			last = afterOperator
		default:
			if kind == quotedName || kind == Number && (last == afterBy || last == afterOption || last == afterOpen && top.ordinal) {
				s.token(sql[start:stop])
			} else {
				s.value(kind, start, stop)
			}
			last = afterOther
		}
	}
}

// endsHere reports whether a semicolon ends the statement.
func (s *Statement) endsHere() bool {
	s.dropLabels()
	return len(s.frames) == 1
}

func (s *Statement) finish() {
	for len(s.frames) > 1 {
		s.pop()
	}
	top := &s.frames[0]
	top.endRun()
	if top.deepest+top.spine > MaxDepth && s.Flaw == "" {
		s.Flaw = TooDeep
	}
	if len(s.Shape) > MaxShape && s.Flaw == "" {
		s.Flaw = TooLarge
	}
	s.Text = s.sql[s.Start:s.End]
}

func (s *Statement) token(text []byte) {
	if len(s.Shape) <= MaxShape {
		s.Shape = append(append(s.Shape, text...), ' ')
	}
}

func (s *Statement) value(kind TokenKind, start, stop int) {
	if len(s.values) >= MaxValues || len(s.Shape) > MaxShape {
		s.Flaw = TooLarge
		return
	}
	n := int32(len(s.values))
	s.values = append(s.values, Value{int32(start), int32(stop), -1, kind})
	s.Slots = append(s.Slots, Slot{n, n, 1})
	s.Shape = append(s.Shape, placeholder, ' ')
}

func (s *Statement) punctuation(c byte, last after) after {
	if c == ')' || c == ']' {
		s.dropLabels()
	}
	top := &s.frames[len(s.frames)-1]
	if top.kind == itemList && (c == ',' || c == ')' || c == ']') {
		s.endItem(top)
	}
	if c == '(' && top.rows {
		top.item = int32(len(s.Shape))
		top.itemSlot = int32(len(s.Slots))
	}
	if len(s.Shape) <= MaxShape {
		s.Shape = append(s.Shape, c, ' ')
	}
	switch c {
	case '(', '[':
		if c == '(' && last == afterIn || c == '[' && last == afterArray {
			s.push(itemList)
		} else {
			s.push(plain)
		}
		return afterOpen
	case ')', ']':
		if len(s.frames) > 1 && top.kind != atomicBlock {
			s.pop()
			top = &s.frames[len(s.frames)-1]
			if top.rows {
				s.endItem(top)
			}
		}
	case ',', ';':
		top.endRun()
		top.item = int32(len(s.Shape))
		top.itemSlot = int32(len(s.Slots))
		if c == ';' {
			return afterStatement
		}
		return afterOpen
	case '.':
		return afterDot
	}
	return afterOther
}

// First returns the first value of a slot.
func (s *Statement) First(slot int) Value { return s.values[s.Slots[slot].first] }

// Next returns the value that follows v in its slot.
func (s *Statement) Next(v Value) (Value, bool) {
	if v.next < 0 {
		return Value{}, false
	}
	return s.values[v.next], true
}

// HasParameters reports whether the statement has a $1 or the like.
func (s *Statement) HasParameters() bool {
	return slices.ContainsFunc(s.values, func(v Value) bool { return v.Kind == Parameter })
}

// Size estimates the memory that the statement holds, apart from its SQL.
func (s *Statement) Size() int {
	const perValue, perSlot, perFrame = 16, 12, 36
	return cap(s.Shape) + perValue*cap(s.values) + perSlot*cap(s.Slots) + perFrame*cap(s.frames)
}

// Shrink drops memory that an unusually large statement left behind, and the reference to its SQL.
func (s *Statement) Shrink() {
	s.sql = nil
	s.Text = nil
	if cap(s.Shape) > 16<<10 || cap(s.values) > 8192 {
		*s = Statement{}
	}
}

// Sample turns the shape back into SQL that the parser accepts, with a dummy value in each slot. slotAt maps the offset of each
// dummy to its slot.
func (s *Statement) Sample() (sql string, slotAt map[int32]int) {
	var out []byte
	slotAt = make(map[int32]int, len(s.Slots))
	for _, c := range s.Shape {
		if c != placeholder {
			out = append(out, c)
			continue
		}
		slot := len(slotAt)
		slotAt[int32(len(out))] = slot
		switch v := s.First(slot); v.Kind {
		case Number:
			out = append(out, '1')
		case Parameter:
			out = append(out, "$1"...)
		case Null, True, False:
			out = append(out, s.sql[v.start:v.end]...)
		case Default:
			out = append(out, "null"...)
		default:
			out = append(out, "'x'"...)
		}
	}
	return string(out), slotAt
}
