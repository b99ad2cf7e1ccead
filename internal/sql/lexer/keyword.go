package lexer

import "slices"

// after is what the last token means for the next one.
type after uint8

const (
	afterOther after = iota
	afterOpen        // a bracket or comma
	afterOperator
	afterDot
	afterIn
	afterArray
	afterBy
	afterIs
	afterBegin
	afterStatement // the start of BEGIN ATOMIC, or a semicolon that does not end the outer statement
	afterOption    // an option whose value decides what the statement does, as in (ANALYZE false)
)

func (s *Statement) word(start, stop int, last after) after {
	mark := len(s.Shape)
	typed := s.sql[start:stop]
	s.Shape = slices.Grow(s.Shape, len(typed)+1)[:mark+len(typed)]
	text := s.Shape[mark:][:len(typed)]
	for i, c := range typed {
		text[i] = lower[c]
	}
	next, literal := afterOther, end
	if last != afterDot {
		next, literal = s.keyword(text, last)
	}
	s.Shape = append(s.Shape, ' ')
	if mark > MaxShape || literal != end {
		s.Shape = s.Shape[:mark]
	}
	if literal != end {
		s.value(literal, start, stop)
	}
	return next
}

// keyword updates the scanner's state for the few keywords that affect a shape. Its second result is the kind of literal if the
// word is one (NULL, TRUE, FALSE or DEFAULT), and otherwise end.
func (s *Statement) keyword(text []byte, last after) (after, TokenKind) {
	top := &s.frames[len(s.frames)-1]
	top.rows = false
	literal := end
	switch string(text) {
	case "in":
		return afterIn, end
	case "array":
		return afterArray, end
	case "is", "not":
		return afterIs, end
	case "begin":
		return afterBegin, end
	case "analyze", "analyse", "full", "concurrently":
		return afterOption, end
	case "by":
		top.ordinal = true
		return afterBy, end
	case "select", "with", "table", "values":
		if top.kind == itemList {
			top.kind = plain // IN (SELECT ...) is no list
		}
		top.rows = string(text) == "values"
		top.ordinal = false
		top.previous = -1
	case "union", "intersect", "except", "join":
		top.spine += 2
	case "or":
		top.endRun()
	case "between":
		top.between = true
	case "and":
		if !top.between {
			top.endRun()
		}
		top.between = false
	case "case":
		s.push(caseBlock)
	case "when":
		if top.kind == caseBlock {
			top.endRun()
		}
	case "atomic":
		if w := words(s.Shape); last == afterBegin && len(s.frames) == 1 &&
			w.take("create function", "create procedure", "create or replace function", "create or replace procedure") {
			s.push(atomicBlock)
			return afterStatement, end
		}
	case "end":
		// END can also be a column label, and then closes nothing.
		if top.kind == caseBlock || top.kind == atomicBlock && last == afterStatement {
			s.pop()
		}
	case "null":
		literal = Null
	case "true":
		literal = True
	case "false":
		literal = False
	case "default":
		if last == afterOpen {
			literal = Default
		}
	}
	if last == afterIs || last == afterOption {
		literal = end
	}
	return afterOther, literal
}
