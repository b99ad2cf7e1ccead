package lexer

import (
	"bytes"
	"hash/maphash"
	"strings"
)

// A Verb is a kind of statement that can be recognised from its first keywords.
type Verb uint8

// The verbs. Only an Ordinary statement, such as a query or DDL, needs the parser.
const (
	Ordinary Verb = iota
	Begin
	Commit
	Rollback
	PrepareTransaction
	Savepoint
	Release
	RollbackTo
	Set // also RESET
	SetConstraints
	Prepare
	Deallocate
	Discard
	Inert // takes no lock that matters
)

// A Command is what the keywords of a statement say.
type Command struct {
	Verb      Verb
	Chain     bool   // AND CHAIN
	All       bool   // SET CONSTRAINTS ALL
	Deferred  bool   // SET CONSTRAINTS ... DEFERRED
	Savepoint uint64 // a hash of its name
}

// Controls reports whether the statement starts or ends a transaction or part of one.
func (c Command) Controls() bool { return c.Verb >= Begin && c.Verb <= RollbackTo }

var nameSeed = maphash.MakeSeed()

func (w words) savepoint(verb Verb) Command {
	if rest := w; rest.take("savepoint") && len(rest) > 0 {
		w = rest
	}
	return Command{Verb: verb, Savepoint: maphash.Bytes(nameSeed, bare(w.next()))}
}

// Command recognises transaction control and session commands.
func (s *Statement) Command() Command {
	w := words(s.Shape)
	switch first := w.next(); string(first) {
	case "begin", "start":
		return Command{Verb: Begin}
	case "commit", "end", "rollback", "abort":
		w.take("work", "transaction")
		switch {
		case w.take("prepared"):
			return Command{Verb: Inert}
		case w.take("to"):
			return w.savepoint(RollbackTo)
		case first[0] == 'c' || first[0] == 'e':
			return Command{Verb: Commit, Chain: w.take("and chain")}
		}
		return Command{Verb: Rollback, Chain: w.take("and chain")}
	case "savepoint":
		return w.savepoint(Savepoint)
	case "release":
		return w.savepoint(Release)
	case "prepare":
		if w.take("transaction \x00") {
			return Command{Verb: PrepareTransaction}
		}
		return Command{Verb: Prepare}
	case "set":
		if w.take("constraints") {
			return Command{Verb: SetConstraints, All: w.take("all"), Deferred: w.has("deferred")}
		}
		w.take("local", "session")
		if w.take("transaction") {
			return Command{Verb: Inert}
		}
		return Command{Verb: Set}
	case "reset":
		return Command{Verb: Set}
	case "deallocate":
		return Command{Verb: Deallocate}
	case "discard":
		return Command{Verb: Discard}
	case "show", "listen", "unlisten", "notify", "checkpoint", "close", "fetch", "move":
		return Command{Verb: Inert}
	}
	return Command{}
}

// A Setting is the effect of SET or RESET.
type Setting struct {
	Name    string // lower case; "all" for RESET ALL
	Value   string // as SHOW would spell it, roughly
	Local   bool
	Reset   bool
	Current bool // FROM CURRENT: the value stays what it is
	Unknown bool // the value could not be read
}

// Setting reads a statement whose verb is Set.
func (s *Statement) Setting() Setting {
	w := words(s.Shape)
	set := Setting{Reset: string(w.next()) == "reset", Local: w.take("local")}
	if !bytes.HasPrefix(w, []byte("session authorization ")) {
		w.take("session")
	}
	switch {
	case w.take("characteristics"):
		return set
	case w.take("session authorization"):
		set.Name = "session_authorization"
	case w.take("time zone"):
		set.Name = "timezone"
	case w.take("schema"):
		set.Name = "search_path"
	case w.take("names"):
		set.Name = "client_encoding"
	default:
		set.Name = strings.ToLower(unquote(w.next()))
	}
	w.take("to", "=")
	set.Reset = set.Reset || w.take("default")
	if set.Reset {
		return set
	}
	set.Current = w.take("from current")
	set.Unknown = s.Flaw != ""
	var items []string
	var scratch []byte
	for slot := 0; len(w) > 0 && !set.Unknown; {
		token := w.next()
		item := unquote(token)
		if string(token) == "," {
			continue
		}
		if string(token) == "\x00" {
			text, ok := s.Literal(s.First(slot), &scratch)
			item = string(text)
			set.Unknown = !ok
			slot++
		}
		if set.Name == "search_path" {
			item = QuoteName(item)
		}
		items = append(items, item)
	}
	set.Value = strings.Join(items, ", ")
	return set
}

// Object returns the name that follows DEALLOCATE or DISCARD, and whether it is the keyword ALL.
func (s *Statement) Object() (name string, all bool) {
	w := words(s.Shape)
	w.next()
	if rest := w; rest.take("prepare") && len(rest) > 0 {
		w = rest
	}
	return unquote(w.peek()), w.take("all")
}

// Prepared splits PREPARE name (types) AS body.
func (s *Statement) Prepared(d Dialect) (name string, types []string, body []byte) {
	w := words(s.Shape)
	w.next()
	name = unquote(w.next())
	if w.take("(") {
		types = []string{""}
		for depth := 1; len(w) > 0; {
			token := w.next()
			if string(token) == "(" {
				depth++
			} else if string(token) == ")" {
				depth--
				if depth == 0 {
					break
				}
			}
			if string(token) == "," && depth == 1 {
				types = append(types, "")
			} else {
				types[len(types)-1] = strings.TrimSpace(types[len(types)-1] + " " + unquote(token))
			}
		}
	}
	for kind, start, stop := d.next(s.Text, 0); kind != end; kind, start, stop = d.next(s.Text, stop) {
		if kind == word && bytes.EqualFold(s.Text[start:stop], []byte("as")) {
			return name, types, s.Text[stop:]
		}
	}
	return name, types, nil
}
