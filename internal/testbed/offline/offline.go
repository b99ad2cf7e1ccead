// Package offline gives tests that need no server a small catalog.
package offline

import (
	"github.com/jackc/pgx/v5/pgtype"

	"pglockorder/config"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/planner"
)

// Schema applies an order to these tables, all of whose columns are integers:
//
//	t, u, v, w (id PRIMARY KEY, n)
//	parents    (id PRIMARY KEY, n, code UNIQUE, UNIQUE (n, id))
//	children   (id PRIMARY KEY, n, parent REFERENCES parents ON DELETE CASCADE, owner, FOREIGN KEY (n, owner) REFERENCES parents (n, id))
//	notes      (id PRIMARY KEY, n, parent REFERENCES parents DEFERRABLE INITIALLY DEFERRED)
//	audited    (id PRIMARY KEY, n), whose updates a trigger passes on to w
func Schema(order []config.OrderEntry) *planner.Schema {
	var relations []*catalog.Relation
	table := func(name string, more ...string) *catalog.Relation {
		oid := uint32(len(relations) + 1)
		r := &catalog.Relation{Summary: catalog.Summary{OID: oid, Root: oid, Schema: "public", Name: name, Kind: catalog.PlainTable}}
		for _, column := range append([]string{"id", "n"}, more...) {
			r.Columns = append(r.Columns, catalog.Column{Name: column, Type: pgtype.Int4OID})
		}
		r.Keys = []catalog.UniqueKey{{Name: name + "_pkey", Primary: true, Columns: []string{"id"}}}
		relations = append(relations, r)
		return r
	}
	for _, name := range []string{"t", "u", "v", "w"} {
		table(name)
	}
	parents := table("parents", "code")
	parents.Keys = append(parents.Keys,
		catalog.UniqueKey{Name: "parents_code", Columns: []string{"code"}},
		catalog.UniqueKey{Name: "parents_pair", Columns: []string{"n", "id"}})
	table("children", "parent", "owner").ForeignKeys = []catalog.ForeignKey{
		{Parent: parents.OID, Columns: []string{"n", "owner"}, ParentColumns: []string{"n", "id"}},
		{Parent: parents.OID, Columns: []string{"parent"}, ParentColumns: []string{"id"}, OnDelete: catalog.Cascade},
	}
	table("notes", "parent").ForeignKeys = []catalog.ForeignKey{
		{Parent: parents.OID, Columns: []string{"parent"}, ParentColumns: []string{"id"}, Deferrable: true, Deferred: true},
	}
	for _, child := range relations {
		for i := range child.ForeignKeys {
			child.ForeignKeys[i].Child = child.OID
			child.Owners = []uint32{parents.OID}
		}
		parents.Referrers = append(parents.Referrers, child.ForeignKeys...)
	}
	passOn := catalog.Routine{
		RoutineName: catalog.RoutineName{OID: 100, Schema: "public", Name: "pass_on"},
		Language:    "plpgsql",
		Source:      "BEGIN UPDATE w SET n = NEW.n WHERE id = NEW.id; RETURN NEW; END",
	}
	table("audited").Triggers = []catalog.Trigger{{Name: "pass_on", Events: catalog.OnUpdate | catalog.ForEachRow, Function: passOn.RoutineName}}
	return planner.NewSchema(catalog.Fixed(relations, nil, passOn), order, 1, &planner.KnownTypes{})
}
