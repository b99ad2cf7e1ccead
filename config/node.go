package config

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// A node is a YAML value that knows where it was written.
type node struct {
	*yaml.Node
	file string
	name string // the key that leads to it
}

// A reader takes in one value of the file.
type reader func(node) error

func (n node) errorf(format string, args ...any) error {
	problem := fmt.Sprintf(format, args...)
	if n.name != "" {
		problem = n.name + ": " + problem
	}
	return &Error{n.place(), problem}
}

func (n node) place() string { return fmt.Sprintf("%s:%d", n.file, n.Line) }

func (n node) child(value *yaml.Node, name string) node {
	if value.Kind == yaml.AliasNode {
		value = value.Alias
	}
	return node{value, n.file, name}
}

// empty reports whether the value is null or blank. A template leaves "" for a value that was not given.
func (n node) empty() bool {
	return n.Kind == yaml.ScalarNode && (n.ShortTag() == "!!null" || strings.TrimSpace(n.Value) == "")
}

func scalar(set setter) reader {
	return func(n node) error {
		if n.Kind != yaml.ScalarNode {
			return n.errorf("expected a single value")
		}
		if err := set(strings.TrimSpace(n.Value)); err != nil {
			return n.errorf("%v", err)
		}
		return nil
	}
}

func boolean(to *bool) reader {
	return scalar(func(value string) error {
		// Decode an untagged, lower-case copy, so that a quoted "True" is read as true.
		if (&yaml.Node{Kind: yaml.ScalarNode, Value: strings.ToLower(value)}).Decode(to) != nil {
			return fmt.Errorf("%q is not a choice; use true or false", value)
		}
		return nil
	})
}

func list(item reader) reader {
	return func(n node) error {
		if n.Kind != yaml.SequenceNode {
			return n.errorf("expected a list; write [a, b], or one item a line after \"- \"")
		}
		for _, value := range n.Content {
			if child := n.child(value, n.name); !child.empty() {
				if err := item(child); err != nil {
					return err
				}
			}
		}
		return nil
	}
}

// fields maps the keys that a mapping may have to their readers. A key with no value is not set.
type fields map[string]reader

func (f fields) read(n node) error {
	known := strings.Join(slices.Sorted(maps.Keys(f)), ", ")
	if n.Kind != yaml.MappingNode {
		return n.errorf("expected `key: value` pairs, with keys from %s", known)
	}
	seen := map[string]int{}
	for pair := range slices.Chunk(n.Content, 2) {
		key := n.child(pair[0], n.name)
		name := strings.ToLower(pair[0].Value)
		if f[name] == nil {
			return key.errorf("unknown key %q; remove it or use one of %s", key.Value, known)
		}
		if line, twice := seen[name]; twice {
			return key.errorf("%s is already set on line %d; keep one of the two", name, line)
		}
		seen[name] = key.Line
		if value := n.child(pair[1], strings.TrimPrefix(n.name+"."+name, ".")); !value.empty() {
			if err := f[name](value); err != nil {
				return err
			}
		}
	}
	return nil
}
