package lexer

type frameKind uint8

const (
	plain frameKind = iota
	itemList
	caseBlock
	atomicBlock
)

// A frame is an open bracket, or the statement itself.
type frame struct {
	kind    frameKind
	rows    bool // a VALUES list is being read at this level
	ordinal bool // numbers after commas are column positions
	between bool // the next AND belongs to a BETWEEN

	// Where the current and the previous list item start, as offsets into Shape and Slots.
	item, itemSlot         int32
	previous, previousSlot int32

	// These give an upper bound on the depth of the syntax tree, deepest + spine, to compare with MaxDepth.
	// run counts the tokens since the last comma, AND, OR or WHEN, and child is the depth of the deepest bracket among them.
	// deepest is the greatest run + child so far.
	// spine is the depth added by joins and set operations, each of which nests all that comes before it.
	run, child, deepest, spine int32
}

func (f *frame) endRun() {
	f.deepest = max(f.deepest, f.run+f.child)
	f.run = 0
	f.child = 0
}

func (s *Statement) push(kind frameKind) {
	if len(s.frames) <= MaxDepth {
		s.frames = append(s.frames, frame{kind: kind, previous: -1, item: int32(len(s.Shape)), itemSlot: int32(len(s.Slots))})
	}
}

func (s *Statement) pop() {
	n := len(s.frames) - 1
	inner := &s.frames[n]
	outer := &s.frames[n-1]
	inner.endRun()
	if inner.kind == caseBlock {
		// A CASE has no joins or set operations of its own. If any were counted, the word was a column label, as in SELECT 1 AS
		// case, and they belong to the outer frame.
		outer.spine = outer.spine + inner.spine
		inner.spine = 0
	}
	outer.child = max(outer.child, inner.deepest+inner.spine)
	s.frames = s.frames[:n]
}

// dropLabels closes each CASE that turns out to have been a column label, which has no END.
func (s *Statement) dropLabels() {
	for s.frames[len(s.frames)-1].kind == caseBlock {
		s.pop()
	}
}
