// Package offline stands in for a server, in tests that run without one. It reads a catalog from DDL,
// and plays transactions into the audit.
package offline

import (
	"pglockorder/config"
	"pglockorder/internal/sql/planner"
)

const smallSchema = `
CREATE TABLE t (id int PRIMARY KEY, n int);
CREATE TABLE u (id int PRIMARY KEY, n int);
CREATE TABLE v (id int PRIMARY KEY, n int);
CREATE TABLE w (id int PRIMARY KEY, n int);
CREATE TABLE parents (id int PRIMARY KEY, n int, code int UNIQUE, UNIQUE (n, id));
CREATE TABLE children (id int PRIMARY KEY, n int, parent int, owner int,
  FOREIGN KEY (n, owner) REFERENCES parents (n, id),
  FOREIGN KEY (parent) REFERENCES parents ON DELETE CASCADE);
CREATE TABLE notes (id int PRIMARY KEY, n int, parent int REFERENCES parents DEFERRABLE INITIALLY DEFERRED);
CREATE TABLE audited (id int PRIMARY KEY, n int);
CREATE FUNCTION pass_on() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN UPDATE w SET n = NEW.n WHERE id = NEW.id; RETURN NEW; END';
CREATE TRIGGER pass_on AFTER UPDATE ON audited FOR EACH ROW EXECUTE FUNCTION pass_on();`

// Schema applies an order to the tables of smallSchema, for tests that do not bring their own.
func Schema(order []config.OrderEntry) *planner.Schema {
	schema, err := ReadSchema(smallSchema, order)
	if err != nil {
		panic(err)
	}
	return schema
}
