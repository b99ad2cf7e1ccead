package lexer

import "slices"

// maxName is the length in bytes to which PostgreSQL cuts a name.
const maxName = 63

// A DDLReach is what a DDL statement's words say of the objects that it changes.
type DDLReach struct {
	// Unknown is set if it may change objects that it does not name.
	Unknown bool
	// Names holds every word that could be a name, and Qualifiers those of them that come before a dot.
	Names, Qualifiers []string
	Schemas           bool // its names may be those of schemas
	Routines          bool // its names may be those of functions or types
}

// Reach finds which objects a statement may change; its DDL.Changes must be set. The result depends only on its shape.
func (s *Statement) Reach() DDLReach {
	w := words(s.Shape)
	verb := string(w.next())
	w.take("or replace")
	w.take("global", "local", "unlogged", "unique", "constraint", "recursive", "materialized", "foreign")
	r := DDLReach{Unknown: s.Flaw != ""}
	switch string(w.next()) {
	case "table", "index", "view", "sequence", "trigger", "rule", "policy":
		// A rename also changes the definition of each view that reads the object.
		r.Unknown = r.Unknown || w.has("rename", "set schema")
	case "schema":
		r.Schemas = true
		r.Unknown = r.Unknown || w.has("rename", "current_user", "current_role", "session_user")
	case "function", "procedure", "routine":
		r.Routines = true
		// A table's catalog entry refers to its trigger functions by name, so these change tables that are not named.
		r.Unknown = r.Unknown || verb == "drop" && w.has("cascade") || verb == "alter" && w.has("rename", "set schema")
	case "type", "domain":
		r.Routines = true
		r.Unknown = r.Unknown || verb != "create"
	case "database", "role", "user", "group", "tablespace", "publication", "subscription", "statistics", "default", "system":
		return DDLReach{}
	default:
		// SELECT INTO and EXPLAIN ANALYZE CREATE make a table that they name.
		r.Unknown = r.Unknown || verb != "select" && verb != "with" && verb != "explain"
	}
	if !r.Unknown {
		r.collect(s)
	}
	return r
}

func (r *DDLReach) collect(s *Statement) {
	var previous string
	for w := words(s.Shape); len(w) > 0; {
		token := w.next()
		switch {
		case string(token) == ".":
			r.Qualifiers = append(r.Qualifiers, previous)
		case len(token) > 0 && (token[0] == '"' || class[token[0]]&isLetter != 0):
			previous = unquote(token)
			previous = previous[:min(len(previous), maxName)]
			r.Names = append(r.Names, previous)
		}
	}
	r.Names = slices.Compact(slices.Sorted(slices.Values(r.Names)))
	r.Qualifiers = slices.Compact(slices.Sorted(slices.Values(r.Qualifiers)))
}

// Databases lists every word that could name a database, in a statement whose DDL is OnDatabase.
func (s *Statement) Databases() []string {
	var r DDLReach
	r.collect(s)
	// TEMPLATE takes a string as well, and is template1 if it is left out.
	s.eachString(func(text []byte) { r.Names = append(r.Names, string(text)) })
	return append(r.Names, "template1")
}
