package lexer

// An Outline summarises the statements of a Query message, from a quick scan.
type Outline struct {
	Statements  int
	Last        int  // where the last statement starts
	LastControl int  // where the last transaction control statement starts; -1 if there is none
	MayBlock    bool // some statement may take a table lock that blocks reads or writes
	Broken      bool // a quote or comment is unterminated, so the server will run none of it
}

// Outline scans a Query message, and stops once it has found more than most statements. It uses s as its scratch space.
func (s *Statement) Outline(sql []byte, most int, d Dialect) Outline {
	o := Outline{LastControl: -1}
	for at := 0; at < len(sql) && o.Statements <= most; {
		at = s.Scan(sql, at, d)
		o.Broken = o.Broken || s.Flaw == Unterminated
		if len(s.Shape) == 0 {
			continue
		}
		o.Statements++
		o.Last = s.Start
		if s.Command().Controls() {
			o.LastControl = s.Start
		}
		ddl := s.DDL()
		if ddl.Procedural {
			ddl = s.Block(d)
		}
		o.MayBlock = o.MayBlock || ddl.Blocks
	}
	return o
}

// ScanFirst reads the first statement that is not empty, and returns where the next one starts.
func (s *Statement) ScanFirst(sql []byte, d Dialect) int {
	next := s.Scan(sql, 0, d)
	for len(s.Shape) == 0 && next < len(sql) {
		next = s.Scan(sql, next, d)
	}
	return next
}
