package lexer

import (
	"slices"
	"strings"
)

// Column names that Respell makes up, for what PostgreSQL 16 has no way to say. The planner looks for them.
const (
	// SelectsOnConflict begins the one column that stands for ON CONFLICT DO SELECT. Its locking clause follows, if it has one,
	// as in "pglockorder: do select for update".
	SelectsOnConflict = "pglockorder: do select"
	// NotMatchedBySource is the condition that turns WHEN MATCHED into WHEN NOT MATCHED BY SOURCE.
	NotMatchedBySource = "pglockorder: not matched by source"
)

// A Respelling is a statement of PostgreSQL 17 to 19, spelled so that the parser of PostgreSQL 16 takes it and finds the same
// locks. For example:
//
//	MERGE INTO t USING JSON_TABLE($1, '$[*]' COLUMNS (id int)) s ON t.id = s.id WHEN MATCHED THEN DELETE RETURNING t.id
//	MERGE INTO t USING JSON_TABLE(_) s ON t.id = s.id WHEN MATCHED THEN DELETE
type Respelling struct {
	SQL string
	// DroppedCalls names the functions that are called in the parts which were left out, and DropsQuery is set if one of those
	// parts has a subquery. Either may take locks.
	DroppedCalls []string
	DropsQuery   bool

	edits []edit
}

// An edit replaces the bytes from start to end of the original SQL.
type edit struct {
	start, end int
	text       string
}

// Respell rewrites the syntax that is newer than the parser. Call it only for a statement that the parser has refused.
func Respell(sql string) Respelling {
	tokens, _ := Tokens([]byte(sql))
	r := respeller{tokens: tokens}
	r.isDDL = r.sees("create") || r.sees("alter")
	if r.sees("repack") {
		r.repack()
	}
	for r.at < len(tokens) {
		if !r.inQuery() && (!r.isDDL || !r.inDDL()) {
			r.pass()
		}
	}
	var out strings.Builder
	copied := 0
	for _, e := range r.edits {
		out.WriteString(sql[copied:e.start] + e.text)
		copied = e.end
	}
	r.SQL = out.String() + sql[copied:]
	return r.Respelling
}

// Moved converts a map from offsets in the original SQL to one from offsets in the new. What was left out is dropped.
func (r *Respelling) Moved(slotAt map[int32]int) map[int32]int {
	offsets := make([]int, 0, len(slotAt))
	for offset := range slotAt {
		offsets = append(offsets, int(offset))
	}
	slices.Sort(offsets)

	moved := make(map[int32]int, len(slotAt))
	edits, shift := r.edits, 0
	for _, offset := range offsets {
		for len(edits) > 0 && edits[0].end <= offset {
			shift += len(edits[0].text) - (edits[0].end - edits[0].start)
			edits = edits[1:]
		}
		if len(edits) == 0 || offset < edits[0].start {
			moved[int32(offset+shift)] = slotAt[int32(offset)]
		}
	}
	return moved
}

// A respeller reads tokens from the left.
type respeller struct {
	Respelling
	tokens []Token
	at     int
	isDDL  bool
	depth  int   // of brackets
	merges []int // the depth of each MERGE that has not ended
}

// word returns the word so many tokens ahead, or behind if that is negative. It is empty where there is none.
func (r *respeller) word(ahead int) string {
	if i := r.at + ahead; i >= 0 && i < len(r.tokens) {
		return r.tokens[i].Word
	}
	return ""
}

func (r *respeller) sees(words ...string) bool {
	for i, word := range words {
		if r.word(i) != word {
			return false
		}
	}
	return true
}

// pass leaves the next token as it is.
func (r *respeller) pass() {
	switch {
	case r.sees("("):
		r.depth++
	case r.sees(")"):
		if r.isInMerge() {
			r.merges = r.merges[:len(r.merges)-1]
		}
		r.depth--
	case r.sees("merge", "into"):
		r.merges = append(r.merges, r.depth)
	}
	r.at++
}

func (r *respeller) isInMerge() bool {
	return len(r.merges) > 0 && r.merges[len(r.merges)-1] == r.depth
}

// lengthTo counts the tokens from the one that is so many ahead, up to one of some words or to the bracket that encloses them.
func (r *respeller) lengthTo(ahead int, ends ...string) int {
	depth, n := 0, ahead
	for ; r.at+n < len(r.tokens); n++ {
		word := r.word(n)
		if depth == 0 && (word == ")" || word == ";" || slices.Contains(ends, word)) {
			break
		}
		switch word {
		case "(":
			depth++
		case ")":
			depth--
		}
	}
	return n
}

// replace puts text in the place of the next count tokens.
func (r *respeller) replace(count int, text string) {
	count = min(count, len(r.tokens)-r.at)
	r.edits = append(r.edits, edit{r.tokens[r.at].Start, r.tokens[r.at+count-1].End, " " + text + " "})
	r.at += count
}

// drop is replace for tokens that may have expressions among them.
func (r *respeller) drop(count int, text string) {
	for n := 1; n < min(count, len(r.tokens)-r.at); n++ {
		if name := r.tokens[r.at+n].Name; name != "" && r.word(n+1) == "(" {
			r.DroppedCalls = append(r.DroppedCalls, name)
		}
		r.DropsQuery = r.DropsQuery || r.word(n) == "select"
	}
	r.replace(count, text)
}

var jsonFunctions = []string{"json", "json_exists", "json_query", "json_scalar", "json_serialize", "json_table", "json_value"}

// inQuery respells what comes next if that is newer syntax of a query, and reports whether it was.
func (r *respeller) inQuery() bool {
	switch {
	case r.word(1) == "(" && slices.Contains(jsonFunctions, r.word(0)):
		r.drop(r.lengthTo(2)+1, r.word(0)+"(_)") // a column, since the value may differ from row to row
	case r.sees("returning") && r.isInMerge():
		r.drop(r.lengthTo(1), "")
	case r.sees("returning", "with", "("):
		r.replace(r.lengthTo(3)+1, "returning")
	case r.sees("not", "matched", "by", "target"):
		r.replace(4, "not matched")
	case r.sees("not", "matched", "by", "source"):
		r.replace(4, "matched and "+QuoteName(NotMatchedBySource))
	case r.sees("do", "select"):
		r.selectOnConflict()
	case r.sees("for", "portion", "of"):
		r.drop(r.lengthTo(3, "as", "set", "using", "where", "returning"), "")
	case r.sees("at", "local"), r.sees("ignore", "nulls"), r.sees("respect", "nulls"):
		r.replace(2, "")
	case r.sees("group", "by", "all") && r.lengthTo(3, "having", "window", "order", "limit", "offset", "union") == 3:
		r.replace(3, "group by 1")
	case r.sees("only") && slices.Contains([]string{"vacuum", "analyze", "analyse"}, r.tokens[0].Word):
		r.replace(1, "")
	default:
		return false
	}
	return true
}

func (r *respeller) selectOnConflict() {
	length := r.lengthTo(2, "where", "returning")
	name := SelectsOnConflict
	for n := 2; n < length; n++ {
		name += " " + r.word(n)
	}
	r.replace(length, "do update set "+QuoteName(name)+" = default")
}

// inDDL is inQuery for CREATE and ALTER.
func (r *respeller) inDDL() bool {
	startsConstraint := slices.Contains([]string{"add", ",", "("}, r.word(-1)) || r.word(-3) == "add" && r.word(-2) == "constraint"
	switch {
	case r.sees("alter", "constraint"):
		r.at += min(3, len(r.tokens)-r.at)
		if length := r.lengthTo(0, ","); length > 0 {
			r.replace(length, "deferrable")
		}
	case r.sees("generated", "always", "as", "("):
		length := r.lengthTo(4) + 1
		if r.word(length) == "virtual" || r.word(length) == "stored" {
			length++
		}
		r.replace(length, "generated always as (1) stored")
	case r.sees("set", "expression", "as", "("):
		r.replace(r.lengthTo(4)+1, "drop expression")
	case r.sees("set", "statistics", "default"):
		r.replace(3, "set statistics 1")
	case r.sees("access", "method", "default"):
		r.replace(3, "access method heap")
	case r.sees("not", "null") && startsConstraint:
		r.replace(3, "check (true)")
	case r.sees("not", "enforced"), r.sees("without", "overlaps"):
		r.replace(2, "")
	case r.sees("enforced") && !startsConstraint, r.sees("period") && r.word(-1) == "," && r.word(2) == ")":
		r.replace(1, "")
	default:
		return false
	}
	return true
}

// repack spells REPACK as the VACUUM FULL that locks the same. Whether it is concurrent is read from its keywords.
func (r *respeller) repack() {
	length := 1
	if r.word(1) == "(" {
		length = r.lengthTo(2) + 1
	}
	r.replace(length, "vacuum full")
	r.at += r.lengthTo(0, "using")
	if r.sees("using") {
		r.replace(r.lengthTo(1), "")
	}
}
