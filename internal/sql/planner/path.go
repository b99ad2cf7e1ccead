package planner

import (
	"hash/maphash"
	"slices"

	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/lexer"
)

// A Path is a session's search_path and temporary tables, which together resolve unqualified names. It is not changed once
// made.
type Path struct {
	schemas     []string // without pg_temp and the system schemas
	user        string   // the one of them that "$user" stands for
	role        string   // whose privileges decide which of them count
	readsSystem bool     // information_schema is on it
	temporary   []string
	hash        uint64
}

var seed = maphash.MakeSeed()

// NewPath reads a search_path for a role, with the session's temporary tables in front of it.
func NewPath(searchPath, role string, temporary []string) *Path {
	p := &Path{temporary: temporary}
	listed := lexer.Names(searchPath, ',')
	for _, schema := range listed {
		if schema == "$user" {
			schema = role
			p.user = role
		}
		p.readsSystem = p.readsSystem || schema == "information_schema"
		if schema != "" && schema != "pg_temp" && !catalog.IsSystemSchema(schema) {
			p.schemas = append(p.schemas, schema)
		}
	}
	if len(p.schemas) > 1 {
		p.role = role // with one schema it makes no difference, so all roles can share their plans
	}
	var h maphash.Hash
	h.SetSeed(seed)
	for _, name := range slices.Concat(listed, []string{"", p.user, p.role, ""}, temporary) {
		maphash.WriteComparable(&h, name)
	}
	p.hash = h.Sum64()
	return p
}

// withTemporary returns a copy of the path with more temporary tables. The hash is not updated, since the copy is used only
// during planning and never as a cache key.
func (p *Path) withTemporary(names ...string) *Path {
	if len(names) == 0 {
		return p
	}
	more := *p
	more.temporary = slices.Concat(p.temporary, names)
	return &more
}
