package config

import (
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"pglockorder/policy/lock"
)

func (c *Config) readOrder(n node) error { return readOrder(n, &c.Order) }

// OrderOf returns the order of a database: that of the first override which gives it one, or else the config's own.
func (c *Config) OrderOf(database string) []OrderEntry {
	for _, o := range c.overrides {
		if o.order != nil && o.match.Database == database {
			return *o.order
		}
	}
	return c.Order
}

func readOrder(n node, order *[]OrderEntry) error {
	lines := map[string]int{}
	return list(func(item node) error {
		var e OrderEntry
		read := fields{"table": scalar(text(&e.Table)), "key": e.readKey, "guarded_by": scalar(text(&e.GuardedBy))}.read
		if item.Kind == yaml.ScalarNode {
			read = scalar(text(&e.Table))
		}
		if err := read(item); err != nil {
			return err
		}
		if strings.EqualFold(e.Table, lock.AdvisoryName) {
			e.Table = lock.AdvisoryName
		}
		line, twice := lines[e.Table]
		switch {
		case e.Table == "":
			return item.errorf("this entry names no table; add table: NAME")
		case twice:
			return item.errorf("%s is already listed on line %d; keep one of the two", e.Table, line)
		case e.GuardedBy == e.Table:
			return item.errorf("%s cannot guard itself; name its parent table in guarded_by", e.Table)
		case e.Table == lock.AdvisoryName && len(e.Key) > 0:
			return item.errorf("%s has no columns; remove key", e.Table)
		}
		lines[e.Table] = item.Line
		*order = append(*order, e)
		return nil
	})(n)
}

func (e *OrderEntry) readKey(n node) error {
	if n.Kind != yaml.ScalarNode {
		return list(scalar(e.addColumns))(n)
	}
	e.AnyOrder = strings.EqualFold(n.Value, "none")
	if e.AnyOrder {
		return nil
	}
	return scalar(e.addColumns)(n)
}

func (e *OrderEntry) addColumns(columns string) error {
	for spelled := range strings.SplitSeq(columns, ",") {
		column := lock.KeyColumn{Name: strings.TrimSpace(spelled)}
		if i := strings.LastIndexAny(column.Name, " \t"); i >= 0 && !strings.HasSuffix(column.Name, `"`) {
			direction := strings.ToLower(column.Name[i+1:])
			if direction != "asc" && direction != "desc" {
				return fmt.Errorf("%q is not a key column; write NAME or NAME desc", column.Name)
			}
			column = lock.KeyColumn{Name: strings.TrimSpace(column.Name[:i]), Descending: direction == "desc"}
		}
		if column.Name == "" || slices.ContainsFunc(e.Key, func(c lock.KeyColumn) bool { return c.Name == column.Name }) {
			return fmt.Errorf("column %q is empty or repeated; name each column once", column.Name)
		}
		e.Key = append(e.Key, column)
	}
	return nil
}
