package lexer

import (
	"bytes"
	"regexp"
)

// DDL is what a statement's keywords say of its effect on tables. Going by keywords also works for syntax that is newer than
// the parser.
type DDL struct {
	Changes    bool // it may change the catalog
	Blocks     bool // it may take a table lock that blocks reads or writes
	Everyday   bool // it blocks only by LOCK, TRUNCATE or REFRESH, which applications run outside migrations too
	Commits    bool // it commits by itself, so it cannot share a transaction
	MayCommit  bool // outside a transaction block it may commit: in a called procedure, or for each partition
	Lock       bool // LOCK TABLE, which unlike the rest takes no snapshot
	Procedural bool // a DO block: see Statement.Block
	OnDatabase bool // it fails if others are connected to a database that it names
	Unbounded  bool // a DO block that changes lock_timeout itself
	// RewritesFirst is set for REPACK (CONCURRENTLY), which asks for its one blocking lock after it has rewritten the table. To
	// cancel it then would lose all that work.
	RewritesFirst bool
}

// DDL classifies the statement. The result depends only on its shape.
func (s *Statement) DDL() DDL { return words(s.Shape).ddl() }

func (w words) ddl() DDL {
	switch string(w.next()) {
	case "do":
		return DDL{Procedural: true}
	case "create":
		return w.create()
	case "alter":
		if w.take("database") {
			return DDL{Changes: true, OnDatabase: w.has("rename to", "tablespace")}
		}
		blocks := w.take("table", "index", "view", "materialized view", "foreign table", "sequence",
			"trigger", "policy", "rule", "domain", "extension") || w.take("type") && w.has("attribute")
		concurrent := w.has("detach partition") && w.has("concurrently", "finalize")
		return DDL{Changes: true, Blocks: blocks && !concurrent}
	case "drop":
		if w.take("database") {
			return DDL{Changes: true, OnDatabase: true}
		}
		exempt := w.take("index concurrently", "role", "user", "group", "tablespace", "subscription", "publication")
		return DDL{Changes: true, Blocks: !exempt}
	case "reassign":
		return DDL{Blocks: true}
	case "import":
		return DDL{Changes: true}
	case "truncate":
		return DDL{Blocks: true, Everyday: true}
	case "lock":
		weak := w.has("in access share mode", "in row share mode", "in row exclusive mode", "in share update exclusive mode", "nowait")
		return DDL{Blocks: !weak, Everyday: true, Lock: true}
	case "vacuum":
		return DDL{Blocks: w.enables("full"), Commits: true}
	case "cluster":
		return DDL{Blocks: true, Commits: len(w) == 0 || string(w) == "verbose ", MayCommit: true}
	case "repack":
		concurrent := w.enables("concurrently")
		return DDL{Blocks: !concurrent, Commits: concurrent || w.repacksAll(), MayCommit: true, RewritesFirst: concurrent}
	case "reindex":
		return DDL{Blocks: !w.enables("concurrently"), Commits: w.has("schema", "database", "system"), MayCommit: true}
	case "refresh":
		return DDL{Blocks: !w.take("materialized view concurrently"), Everyday: true}
	}
	return DDL{}
}

// repacksAll reports whether what follows REPACK names no table.
func (w words) repacksAll() bool {
	if w.take("(") {
		for len(w) > 0 && !w.take(")") {
			w.next()
		}
	}
	return len(w) == 0 || w.take("using index")
}

func (w words) create() DDL {
	replaces := w.take("or replace")
	w.take("global", "local")
	temporary := w.take("temporary", "temp")
	w.take("unlogged", "unique", "constraint", "recursive", "foreign")
	ddl := DDL{Changes: !temporary}
	switch string(w.next()) {
	case "index":
		ddl.Blocks = !w.take("concurrently")
	case "database":
		ddl.OnDatabase = true
	case "trigger", "policy", "rule", "extension":
		ddl.Blocks = true
	case "view":
		ddl.Blocks = replaces
	case "table", "schema":
		ddl.Blocks = w.has("references", "partition of", "create index", "create unique index", "create trigger")
	}
	return ddl
}

// Block classifies a DO block by the statements in its body, and in the strings that it may EXECUTE.
func (s *Statement) Block(d Dialect) DDL {
	found := DDL{Procedural: true, Everyday: true}
	s.eachString(func(body []byte) { found.scanBlock(body, d, 0) })
	return found
}

func (s *Statement) eachString(visit func([]byte)) {
	var scratch []byte
	for _, v := range s.values {
		if text, ok := s.Literal(v, &scratch); ok && v.Kind != Number {
			visit(text)
		}
	}
}

var setsLockTimeout = regexp.MustCompile(`set(\s+local|\s+session|_config\s*\()?[\s'"]*lock_timeout`)

func (found *DDL) scanBlock(body []byte, d Dialect, depth int) {
	const maxNesting = 3
	lower := bytes.ToLower(body)
	found.Unbounded = found.Unbounded || setsLockTimeout.Match(lower)
	dynamic := bytes.Contains(lower, []byte("execute"))
	var part Statement
	for i := 0; i < len(body); {
		i = part.Scan(body, i, d)
		starts, nests := true, false
		for w := words(part.Shape); len(w) > 0; {
			if starts {
				inner := w.ddl()
				found.Changes = found.Changes || inner.Changes
				found.Blocks = found.Blocks || inner.Blocks
				found.Everyday = found.Everyday && (inner.Everyday || !inner.Blocks)
				nests = nests || inner.Procedural
			}
			token := string(w.next())
			found.Commits = found.Commits || starts && depth == 0 && (token == "commit" || token == "rollback")
			found.MayCommit = found.MayCommit || starts && depth == 0 && (token == "call" || token == "do")
			starts = token == "begin" || token == "then" || token == "else" || token == "loop"
		}
		if (dynamic || nests) && depth < maxNesting {
			part.eachString(func(text []byte) { found.scanBlock(text, d, depth+1) })
		}
	}
}

// Repeatable reports whether the statement is safe to retry after it fails outside a transaction block. A DO block that may
// have committed part of its work is not.
func (d DDL) Repeatable() bool { return !d.Procedural || !d.Commits && !d.MayCommit }
