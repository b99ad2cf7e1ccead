package rewrite

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// A Literal is a value that is written in a statement, with what the statement does with it.
type Literal struct {
	Start, End int
	Value      string
	// Table is the name or alias before the column's name, or else the statement's first table.
	Table string
	// Column is what the value is compared with or assigned to. For an argument it is the position, as in "#1".
	Column string
	// Operator is that of a comparison, and "=" for an item of an IN list. It is empty if the value is not compared.
	Operator string
	// Item is the position of the value's row in VALUES, or of the value in an IN list.
	Item int
}

var (
	comparisons = []string{"=", "<", "<=", ">", ">="}
	number      = regexp.MustCompile(`^\.?\d`)
)

// Literals lists the numbers and strings of a statement that belong to a column or to a function's argument.
func Literals(sql string) (found []Literal) {
	s, ok := read(sql)
	if !ok {
		return nil
	}
	table := s.firstTable()
	setFrom, setTo := s.assignments()
	var open []bracket
	for i, t := range s.tokens {
		switch t.Word {
		case "(", "[":
			open = append(open, s.bracketAt(i))
		case ")", "]":
			open = open[:len(open)-1]
		case ",":
			if len(open) > 0 {
				open[len(open)-1].item++
			}
		}
		literal, isLiteral := s.literalAt(i)
		if !isLiteral {
			continue
		}
		literal.Table = table
		switch {
		case i >= 2 && slices.Contains(comparisons, s.tokens[i-1].Word):
			s.nameColumn(&literal, i-2)
			if i < setFrom || i >= setTo || s.depths[i] > 0 {
				literal.Operator = s.tokens[i-1].Word
			}
		case len(open) > 0 && (s.has(i-1, "(") || s.has(i-1, "[") || s.has(i-1, ",")):
			s.placeIn(&literal, open[len(open)-1])
		}
		if literal.Column != "" {
			found = append(found, literal)
		}
	}
	s.nameInserted(found)
	return found
}

// A bracket is one that is open at some token.
type bracket struct {
	at, item int
	compared int // the index of the column that its items are compared with, or -1
}

func (s statement) bracketAt(at int) bracket {
	switch {
	case s.has(at-1, "in") && !s.has(at-2, "not"):
		return bracket{at: at, compared: at - 2}
	case s.has(at-2, "=", "any"):
		return bracket{at: at, compared: at - 3}
	case s.has(at-4, "=", "any", "(", "array"):
		return bracket{at: at, compared: at - 5}
	}
	return bracket{at: at, compared: -1}
}

func (s statement) placeIn(literal *Literal, b bracket) {
	if b.compared < 0 {
		literal.Column = "#" + strconv.Itoa(b.item+1)
		return
	}
	s.nameColumn(literal, b.compared)
	literal.Operator = "="
	literal.Item = b.item
}

func (s statement) literalAt(at int) (literal Literal, ok bool) {
	t := s.tokens[at]
	literal = Literal{Start: t.Start, End: t.End, Value: s.sql[t.Start:t.End]}
	if t.Value != nil {
		literal.Value = *t.Value
	}
	return literal, t.Value != nil || number.MatchString(literal.Value)
}

func (s statement) nameColumn(literal *Literal, at int) {
	literal.Column = s.tokens[at].Name
	if at >= 2 && s.has(at-1, ".") {
		literal.Table = s.tokens[at-2].Name
	}
}

// nameInserted gives the literals in the VALUES of an INSERT their columns and their rows.
func (s statement) nameInserted(literals []Literal) {
	verb, first := s.verb(), s.find(0, "values")+1
	if !s.has(verb, "insert") || first >= len(s.tokens) {
		return
	}
	open := s.nameEnd(verb + 2)
	if s.has(open, "as") {
		open += 2
	}
	columns := s.columnsAt(open)
	byStart := map[int]*Literal{}
	for i := range literals {
		byStart[literals[i].Start] = &literals[i]
	}
	for row, bounds := range s.items(first, s.find(first, "on conflict", "returning")) {
		if bounds[1]-bounds[0] < 3 {
			continue
		}
		for n, item := range s.items(bounds[0]+1, bounds[1]-1) {
			if literal := byStart[s.tokens[item[0]].Start]; literal != nil {
				literal.Item = row
				if n < len(columns) {
					literal.Column = columns[n]
				}
			}
		}
	}
}

// assignments returns the bounds of an UPDATE's or an upsert's SET list.
func (s statement) assignments() (from, to int) {
	from = s.find(0, "set")
	return from, s.find(from, "from", "where", "returning")
}

// FirstTable returns the bare name of the table that a statement writes, or else of the first that it reads.
func FirstTable(sql string) string {
	s, _ := read(sql)
	return s.firstTable()
}

func (s statement) firstTable() string {
	at := s.verb()
	if !s.has(at, "update") {
		at = s.find(at, "into", "from")
	}
	if s.has(at+1, "only") {
		at++
	}
	if at+1 >= len(s.tokens) {
		return ""
	}
	return s.tokens[s.nameEnd(at+1)-1].Name
}

// WithValues writes each literal's Value in its place. The literals are some of the statement's, in their order.
func WithValues(sql string, literals []Literal) string {
	var text strings.Builder
	from := 0
	for _, literal := range literals {
		text.WriteString(sql[from:literal.Start])
		if _, err := strconv.ParseUint(literal.Value, 10, 64); err == nil && number.MatchString(sql[literal.Start:]) {
			text.WriteString(literal.Value)
		} else {
			text.WriteString(Quote(literal.Value))
		}
		from = literal.End
	}
	return text.String() + sql[from:]
}

// WithParameters writes some SQL in place of each of $1, $2 and so on.
func WithParameters(sql string, spelled []string) string {
	s, _ := read(sql)
	var text strings.Builder
	from := 0
	for _, t := range s.tokens {
		if sql[t.Start] != '$' {
			continue
		}
		if n, err := strconv.Atoi(sql[t.Start+1 : t.End]); err == nil && n >= 1 && n <= len(spelled) {
			text.WriteString(sql[from:t.Start] + spelled[n-1])
			from = t.End
		}
	}
	return text.String() + sql[from:]
}

var escapes = strings.NewReplacer(`\`, `\\`, `'`, `''`, "\n", `\n`, "\r", `\r`)

// Quote spells a string literal on one line, in a way that does not depend on standard_conforming_strings.
func Quote(value string) string {
	if strings.ContainsAny(value, "\\\n\r") {
		return "E'" + escapes.Replace(value) + "'"
	}
	return "'" + escapes.Replace(value) + "'"
}
