package prove

import (
	"cmp"
	"slices"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/tape"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/rewrite"
)

const (
	// maxTakes is how many recorded transactions are kept for one side of a cycle, and maxCasts how many sets of them are tried.
	maxTakes = 40
	maxCasts = 5
	// maxPartyLength bounds the statements of a transaction that can be a party.
	maxPartyLength = 5000
)

// A take is a recorded transaction that has the two statements of one side of a cycle.
type take struct {
	point
	settings   []string
	before     []tape.Sent // the earlier statements of the test's wrapping transaction
	statements []tape.Sent
	role       predict.Role
	hasOneRole bool
	// missed is how many of its two statements matched no row.
	missed int
	// lacksLock is set once the server has shown that one of the two matches rows and yet does not take its lock.
	lacksLock bool
}

// A point is a moment in the recording.
type point struct {
	database, run, statement int
}

func (p point) compare(other point) int {
	return cmp.Or(p.database-other.database, p.run-other.run, p.statement-other.statement)
}

// A side is one position of a cycle.
type side struct {
	roles []predict.Role
	takes []*take
	seen  int // how many transactions would have been takes, but for maxTakes
}

// findTakes reads the tape once, and gives each side its takes.
func findTakes(t *tape.Tape, sides []*side, savepointDepth int) error {
	byWanted := map[event.Fingerprint][]*side{}
	for _, s := range sides {
		for _, role := range s.roles {
			if !slices.Contains(byWanted[role.WantedBy], s) {
				byWanted[role.WantedBy] = append(byWanted[role.WantedBy], s)
			}
		}
	}
	return t.Play(func(number int, run *tape.Run) bool {
		if run.Database == noCopy {
			return true
		}
		for _, whole := range transactionsOf(run, savepointDepth) {
			whole.database = run.Database
			whole.run = number
			whole.settings = run.Settings
			offer(whole, byWanted)
		}
		return true
	})
}

func offer(whole take, byWanted map[event.Fingerprint][]*side) {
	matched := map[event.Fingerprint]bool{}
	for _, sent := range whole.statements[:min(len(whole.statements), maxPartyLength)] {
		matched[sent.Fingerprint] = matched[sent.Fingerprint] || sent.Rows != 0
	}
	offered := map[*side]bool{}
	for fingerprint := range matched {
		for _, s := range byWanted[fingerprint] {
			if !offered[s] && len(whole.statements) <= maxPartyLength {
				offered[s] = true
				s.consider(whole, matched)
			}
		}
	}
}

// consider keeps a transaction if it has one of the side's roles. matched has an entry for each of its statements.
func (s *side) consider(t take, matched map[event.Fingerprint]bool) {
	roles := 0
	for _, role := range s.roles {
		if len(occurrences(t.statements, role)) == 0 {
			continue
		}
		missed := 0
		for _, fingerprint := range []event.Fingerprint{role.HeldBy, role.WantedBy} {
			if !matched[fingerprint] {
				missed++
			}
		}
		if roles++; roles == 1 || missed < t.missed {
			t.role = role
			t.missed = missed
		}
	}
	if roles == 0 {
		return
	}
	t.hasOneRole = roles == 1
	s.seen++
	s.takes = append(s.takes, &t)
	slices.SortStableFunc(s.takes, func(a, b *take) int { return a.missed - b.missed })
	s.takes = s.takes[:min(len(s.takes), maxTakes)]
}

// occurrences returns pairs of indexes: a statement that may take a role's held lock, and one that may then ask for the other.
func occurrences(statements []tape.Sent, role predict.Role) (pairs [][2]int) {
	const most = 12
	var held, wanted []int
	for i, sent := range statements {
		if sent.Fingerprint == role.HeldBy {
			held = append(held, i)
		}
		if sent.Fingerprint == role.WantedBy {
			wanted = append(wanted, i)
		}
	}
	for _, h := range held[:min(len(held), most)] {
		later, _ := slices.BinarySearch(wanted, h+1)
		for _, w := range wanted[later:min(len(wanted), later+most)] {
			pairs = append(pairs, [2]int{h, w})
		}
	}
	switch {
	case role.HeldBy == role.WantedBy && !role.IsLoop:
		var alone [][2]int
		for _, h := range held[:min(len(held), most)] {
			alone = append(alone, [2]int{h, h})
		}
		return append(pairs, alone...)
	case len(pairs) == 0 && len(held) > 0 && len(wanted) > 0 && role.Wanted.Origin.Traits().ByForeignKey:
		return [][2]int{{held[len(held)-1], wanted[0]}} // a deferred check waits at COMMIT
	}
	return pairs
}

// transactionsOf returns the application's transactions in a run. If the run wraps a test, those are its savepoints at a depth,
// and each statement outside them.
func transactionsOf(run *tape.Run, savepointDepth int) (found []take) {
	all := run.Statements
	isSavepoint := func(s tape.Sent) bool { return s.Verb == lexer.Savepoint }
	if savepointDepth == 0 || !slices.ContainsFunc(all, isSavepoint) {
		return []take{{statements: all}}
	}
	add := func(from int, statements []tape.Sent) {
		found = append(found, take{point: point{statement: from}, before: all[:from], statements: statements})
	}
	var open []string
	start := 0
	for i, sent := range all {
		wasInside := len(open) >= savepointDepth
		at := lastIndex(open, savepointName(sent))
		switch {
		case isSavepoint(sent):
			open = append(open, savepointName(sent))
		case at >= 0 && (sent.Verb == lexer.Release || at == savepointDepth-1):
			open = open[:at]
		case at >= 0:
			open = open[:at+1]
		case sent.Verb == lexer.Commit || sent.Verb == lexer.Rollback:
			open = nil
		case !wasInside && sent.Verb == lexer.Ordinary:
			add(i, all[i:i+1])
		}
		if isInside := len(open) >= savepointDepth; isInside && !wasInside {
			start = i
		} else if wasInside && !isInside {
			add(start, slices.Concat(tape.Split("BEGIN"), all[start+1:i], tape.Split("COMMIT")))
		}
	}
	return found
}

func savepointName(sent tape.Sent) string {
	if sent.Verb != lexer.Savepoint && sent.Verb != lexer.Release && sent.Verb != lexer.RollbackTo {
		return ""
	}
	tokens, _ := lexer.Tokens([]byte(sent.SQL))
	tokens = slices.DeleteFunc(tokens, func(t lexer.Token) bool { return t.Name == "" })
	return tokens[len(tokens)-1].Name
}

func lastIndex(names []string, name string) int {
	for i, each := range slices.Backward(names) {
		if each == name {
			return i
		}
	}
	return -1
}

// A cast is a take for each side of a cycle.
type cast struct {
	takes []*take
	// shared is how many of the takes wait with a value that the next one holds with. If all do, they may meet as recorded.
	shared int
	cost   int
}

// chooseCasts returns the sets of takes that are likeliest to meet.
func chooseCasts(sides []*side) (chosen []cast) {
	values := map[*take][2]map[string]bool{}
	casts := []cast{{}}
	for _, s := range sides {
		var longer []cast
		for _, t := range s.takes {
			values[t] = [2]map[string]bool{valuesOf(t, t.role.HeldBy), valuesOf(t, t.role.WantedBy)}
			for _, c := range casts {
				longer = append(longer, cast{takes: append(slices.Clip(c.takes), t)}.scored(values))
			}
		}
		slices.SortStableFunc(longer, func(a, b cast) int { return a.cost - b.cost })
		casts = longer[:min(len(longer), maxTakes*maxTakes/4)]
	}
	uses := map[*take]int{}
	for len(chosen) < maxCasts && len(casts) > 0 {
		wear := func(c cast) (sum int) {
			for _, t := range c.takes {
				sum += uses[t]
			}
			return sum*reuseCost + c.cost
		}
		best := slices.MinFunc(casts, func(a, b cast) int { return wear(a) - wear(b) })
		chosen = append(chosen, best)
		casts = slices.DeleteFunc(casts, func(c cast) bool { return slices.Equal(c.takes, best.takes) })
		for _, t := range best.takes {
			uses[t]++
		}
	}
	return chosen
}

// What makes a cast less promising. Two runs of one recording tend to queue on their first lock, or on a unique index.
const (
	missedCost   = 3
	unsharedCost = 2
	twinCost     = 5
	reuseCost    = 3
)

func (c cast) scored(values map[*take][2]map[string]bool) cast {
	for i, t := range c.takes {
		next := c.takes[(i+1)%len(c.takes)]
		c.cost += t.missed*missedCost + unsharedCost
		if t.point == next.point && len(c.takes) > 1 {
			c.cost += twinCost
		}
		for value := range values[t][1] {
			if values[next][0][value] {
				c.shared++
				c.cost -= unsharedCost
				break
			}
		}
	}
	return c
}

// valuesOf returns the values that may be keys, in those of a take's statements that have a fingerprint.
func valuesOf(t *take, fingerprint event.Fingerprint) map[string]bool {
	const most = 200
	values := map[string]bool{}
	for _, sent := range t.statements {
		if sent.Fingerprint != fingerprint || len(values) > most {
			continue
		}
		var spelled []string
		for _, cell := range sent.Parameters {
			spelled = append(spelled, rewrite.Quote(string(cell.Data)))
		}
		for _, literal := range rewrite.Literals(rewrite.WithParameters(sent.SQL, spelled)) {
			if literal.Operator == "=" || isKeyName(literal.Column) {
				values[literal.Value] = true
			}
		}
	}
	return values
}
