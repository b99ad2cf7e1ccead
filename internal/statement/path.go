package statement

import (
	"hash/maphash"
	"slices"

	"pglockorder/internal/sqltext"
)

// A Path is what a session resolves unqualified names by. It is not changed once made.
type Path struct {
	schemas   []string
	temporary []string
	hash      uint64
}

var seed = maphash.MakeSeed()

// NewPath reads a search_path for a role, with the session's temporary tables in front of it.
func NewPath(searchPath, role string, temporary []string) *Path {
	p := &Path{schemas: sqltext.Names(searchPath, ','), temporary: temporary}
	if i := slices.Index(p.schemas, "$user"); i >= 0 {
		p.schemas[i] = role
	}
	if !slices.Contains(p.schemas, "pg_catalog") {
		p.schemas = slices.Insert(p.schemas, 0, "pg_catalog")
	}
	var h maphash.Hash
	h.SetSeed(seed)
	for _, name := range slices.Concat(p.schemas, []string{""}, temporary) {
		maphash.WriteComparable(&h, name)
	}
	p.hash = h.Sum64()
	return p
}

// find picks, of the relations with one name, the one that SQL means.
func (p *Path) find(candidates []*table, schema, name string) (found *table, temporary bool) {
	if schema == "pg_temp" || schema == "" && slices.Contains(p.temporary, name) {
		return nil, true
	}
	schemas := p.schemas
	if schema != "" {
		schemas = []string{schema}
	}
	for _, in := range schemas {
		if i := slices.IndexFunc(candidates, func(t *table) bool { return t.Schema == in }); i >= 0 {
			return candidates[i], false
		}
	}
	return nil, false
}
