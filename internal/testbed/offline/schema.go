package offline

import (
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5/pgtype"
	pg "github.com/pganalyze/pg_query_go/v5"

	"pglockorder/config"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/planner"
)

// ReadSchema makes the catalog that a server would have after some DDL, all of it in the schema public.
// It reads CREATE TABLE with keys and foreign keys, CREATE VIEW, CREATE FUNCTION and CREATE TRIGGER. Other DDL is an error.
func ReadSchema(ddl string, order []config.OrderEntry) (*planner.Schema, error) {
	parsed, err := pg.Parse(ddl)
	if err != nil {
		return nil, err
	}
	d := definitions{views: map[uint32]string{}}
	for i, raw := range parsed.GetStmts() {
		switch statement := raw.GetStmt().GetNode().(type) {
		case *pg.Node_CreateStmt:
			err = d.createTable(statement.CreateStmt)
		case *pg.Node_ViewStmt:
			err = d.createView(statement.ViewStmt)
		case *pg.Node_CreateFunctionStmt:
			err = d.createFunction(statement.CreateFunctionStmt)
		case *pg.Node_CreateTrigStmt:
			err = d.createTrigger(statement.CreateTrigStmt)
		default:
			err = fmt.Errorf("%T is not supported", statement)
		}
		if err != nil {
			return nil, fmt.Errorf("statement %d of the schema: %w", i+1, err)
		}
	}
	d.linkForeignKeys()
	return planner.NewSchema(catalog.Fixed(d.relations, d.views, d.routines...), order, 1, &planner.KnownTypes{}), nil
}

// firstFunctionOID keeps the OIDs of functions apart from those of relations, which count from 1.
const firstFunctionOID = 1000

// definitions holds what the DDL has made so far.
type definitions struct {
	relations []*catalog.Relation
	views     map[uint32]string
	routines  []catalog.Routine
}

func (d *definitions) addRelation(name string, kind catalog.RelationKind) *catalog.Relation {
	oid := uint32(len(d.relations) + 1)
	r := &catalog.Relation{Summary: catalog.Summary{OID: oid, Root: oid, Schema: "public", Name: name, Kind: kind}}
	d.relations = append(d.relations, r)
	return r
}

func (d *definitions) relation(name *pg.RangeVar) (*catalog.Relation, error) {
	for _, r := range d.relations {
		if r.Name == name.GetRelname() {
			return r, nil
		}
	}
	return nil, fmt.Errorf("there is no table %s", name.GetRelname())
}

func (d *definitions) createView(create *pg.ViewStmt) error {
	view := d.addRelation(create.GetView().GetRelname(), catalog.View)
	for _, target := range create.GetQuery().GetSelectStmt().GetTargetList() {
		name := target.GetResTarget().GetName()
		if fields := names(target.GetResTarget().GetVal().GetColumnRef().GetFields()); name == "" && len(fields) > 0 {
			name = fields[len(fields)-1]
		}
		view.Columns = append(view.Columns, catalog.Column{Name: name})
	}
	query, err := pg.Deparse(&pg.ParseResult{Stmts: []*pg.RawStmt{{Stmt: create.GetQuery()}}})
	d.views[view.OID] = query
	return err
}

func (d *definitions) createFunction(create *pg.CreateFunctionStmt) error {
	oid := uint32(firstFunctionOID + len(d.routines))
	routine := catalog.Routine{RoutineName: catalog.RoutineName{OID: oid, Schema: "public", Name: names(create.GetFuncname())[0]}}
	for _, node := range create.GetParameters() {
		parameter := node.GetFunctionParameter()
		typeOID, err := typeNamed(lastName(parameter.GetArgType()))
		if err != nil {
			return err
		}
		routine.Parameters = append(routine.Parameters, catalog.RoutineParameter{Name: parameter.GetName(), Type: typeOID})
	}
	for _, node := range create.GetOptions() {
		switch option := node.GetDefElem(); option.GetDefname() {
		case "language":
			routine.Language = option.GetArg().GetString_().GetSval()
		case "as":
			routine.Source = names(option.GetArg().GetList().GetItems())[0]
		}
	}
	d.routines = append(d.routines, routine)
	return nil
}

func (d *definitions) createTrigger(create *pg.CreateTrigStmt) error {
	table, err := d.relation(create.GetRelation())
	if err != nil {
		return err
	}
	function := names(create.GetFuncname())[0]
	at := slices.IndexFunc(d.routines, func(r catalog.Routine) bool { return r.Name == function })
	if at < 0 {
		return fmt.Errorf("there is no function %s", function)
	}
	// The parser gives the timing and the events as the same bits that pg_trigger.tgtype has.
	events := catalog.Events(create.GetTiming() | create.GetEvents())
	if create.GetRow() {
		events |= catalog.ForEachRow
	}
	table.Triggers = append(table.Triggers, catalog.Trigger{
		Name:       create.GetTrigname(),
		Events:     events,
		Columns:    names(create.GetColumns()),
		Function:   d.routines[at].RoutineName,
		Deferrable: create.GetDeferrable(),
		Deferred:   create.GetInitdeferred(),
	})
	return nil
}

func names(nodes []*pg.Node) (all []string) {
	for _, node := range nodes {
		all = append(all, node.GetString_().GetSval())
	}
	return all
}

// lastName returns the name of a type without its schema.
func lastName(typeName *pg.TypeName) string {
	parts := names(typeName.GetNames())
	return parts[len(parts)-1]
}

func typeNamed(name string) (uint32, error) {
	builtin, known := pgtype.NewMap().TypeForName(name)
	if !known {
		return 0, fmt.Errorf("the type %s is not supported", name)
	}
	return builtin.OID, nil
}
