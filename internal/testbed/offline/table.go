package offline

import (
	"fmt"
	"slices"
	"strings"

	pg "github.com/pganalyze/pg_query_go/v5"

	"pglockorder/internal/sql/catalog"
)

func (d *definitions) createTable(create *pg.CreateStmt) error {
	table := d.addRelation(create.GetRelation().GetRelname(), catalog.PlainTable)
	if create.GetPartspec() != nil {
		table.Kind = catalog.PartitionedTable
	}
	if create.GetPartbound() != nil {
		parent, err := d.relation(create.GetInhRelations()[0].GetRangeVar())
		if err != nil {
			return err
		}
		table.Root = parent.Root
		table.Columns = parent.Columns
		table.Keys = parent.Keys
	}
	for _, element := range create.GetTableElts() {
		var err error
		if column := element.GetColumnDef(); column != nil {
			err = d.addColumn(table, column)
		} else {
			err = d.addConstraint(table, element.GetConstraint(), nil)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (d *definitions) addColumn(table *catalog.Relation, definition *pg.ColumnDef) error {
	typeName := lastName(definition.GetTypeName())
	isSerial := typeName == "serial"
	if isSerial {
		typeName = "int4"
	}
	typeOID, err := typeNamed(typeName)
	if err != nil {
		return err
	}
	column := catalog.Column{Name: definition.GetColname(), Type: typeOID, StartsNull: !isSerial}
	for _, node := range definition.GetConstraints() {
		if node.GetConstraint().GetContype() == pg.ConstrType_CONSTR_DEFAULT {
			column.StartsNull = false
		} else if err := d.addConstraint(table, node.GetConstraint(), []string{column.Name}); err != nil {
			return err
		}
	}
	table.Columns = append(table.Columns, column)
	return nil
}

// addConstraint adds a constraint. If it was written after a column, columns has the name of that.
func (d *definitions) addConstraint(table *catalog.Relation, c *pg.Constraint, columns []string) error {
	if columns == nil {
		columns = names(slices.Concat(c.GetKeys(), c.GetFkAttrs()))
	}
	switch c.GetContype() {
	case pg.ConstrType_CONSTR_NOTNULL:
	case pg.ConstrType_CONSTR_PRIMARY:
		table.Keys = slices.Insert(table.Keys, 0, catalog.UniqueKey{Name: table.Name + "_pkey", Primary: true, Columns: columns})
	case pg.ConstrType_CONSTR_UNIQUE:
		table.Keys = append(table.Keys, catalog.UniqueKey{Name: table.Name + "_" + strings.Join(columns, "_") + "_key", Columns: columns})
	case pg.ConstrType_CONSTR_FOREIGN:
		return d.addForeignKey(table, c, columns)
	// After a column, the parser gives these two as constraints of their own, which follow the foreign key.
	case pg.ConstrType_CONSTR_ATTR_DEFERRABLE:
		table.ForeignKeys[len(table.ForeignKeys)-1].Deferrable = true
	case pg.ConstrType_CONSTR_ATTR_DEFERRED:
		table.ForeignKeys[len(table.ForeignKeys)-1].Deferred = true
	default:
		return fmt.Errorf("%s is not supported", c.GetContype())
	}
	return nil
}

func (d *definitions) addForeignKey(child *catalog.Relation, c *pg.Constraint, columns []string) error {
	parent, err := d.relation(c.GetPktable())
	if err != nil {
		return err
	}
	parentColumns := names(c.GetPkAttrs())
	if parentColumns == nil {
		parentColumns = parent.Keys[0].Columns
	}
	child.ForeignKeys = append(child.ForeignKeys, catalog.ForeignKey{
		Name:          child.Name + "_" + strings.Join(columns, "_") + "_fkey",
		Child:         child.OID,
		Parent:        parent.Root,
		Columns:       columns,
		ParentColumns: parentColumns,
		OnDelete:      catalog.ReferentialAction(c.GetFkDelAction()),
		OnUpdate:      catalog.ReferentialAction(c.GetFkUpdAction()),
		Deferrable:    c.GetDeferrable(),
		Deferred:      c.GetInitdeferred(),
	})
	return nil
}

// linkForeignKeys fills in what the catalog derives from foreign keys: Owners, Referrers and SharedBy.
func (d *definitions) linkForeignKeys() {
	for _, child := range d.relations {
		for _, key := range child.ForeignKeys {
			child.Owners = sortedUnion(child.Owners, key.Parent)
		}
		for _, key := range child.ForeignKeys {
			parent := d.relations[key.Parent-1]
			parent.Referrers = append(parent.Referrers, key)
			parent.SharedBy = sortedUnion(parent.SharedBy, child.OID)
			parent.SharedBy = sortedUnion(parent.SharedBy, child.Owners...)
		}
	}
}

func sortedUnion(oids []uint32, more ...uint32) []uint32 {
	oids = append(oids, more...)
	slices.Sort(oids)
	return slices.Compact(oids)
}
