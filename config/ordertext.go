package config

import (
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// An orderText is the lines of a config file, split around the entries of its order.
type orderText struct {
	before, after []string
	margin        string // the indentation of the file's top-level keys
	keyComments   []string
	indent        string // of the entries' dashes
	entries       []entryText
	others        string // the other keys and their values, to check that an edit has left them alone
}

// An entryText is an entry of the order as it was typed, without its indentation.
type entryText struct {
	OrderEntry
	comments []string // the comments and blank lines above it
	lines    []string
}

func splitOrder(path, text string) (*orderText, error) {
	var document yaml.Node
	if err := yaml.Unmarshal([]byte(text), &document); err != nil {
		return nil, syntaxError(path, []byte(text), err)
	}
	lines := strings.Split(strings.TrimSuffix(text, "\n"), "\n")
	o := &orderText{before: lines, indent: "  "}
	if len(document.Content) == 0 || (node{Node: document.Content[0]}).empty() {
		return o, nil
	}
	root := node{Node: document.Content[0], file: path}
	if root.Kind != yaml.MappingNode || root.Style == yaml.FlowStyle {
		return nil, root.errorf("expected a config with one `key: value` a line")
	}
	o.margin = strings.Repeat(" ", root.Content[0].Column-1)
	o.indent = o.margin + o.indent
	for i := 0; i < len(root.Content); i += 2 {
		key, value := root.Content[i], root.Content[i+1]
		if !strings.EqualFold(key.Value, "order") {
			o.others += key.Value + spell(value)
			continue
		}
		end := len(lines)
		if i+2 < len(root.Content) {
			end = root.Content[i+2].Line - 1
		}
		// Comments at the end are about the next key, or the file.
		for end > key.Line && isFiller(lines[end-1]) {
			end--
		}
		o.before = lines[:key.Line-1]
		o.after = lines[end:]
		if err := o.readEntries(root.child(value, "order"), lines[key.Line-1:end], key.Line); err != nil {
			return nil, err
		}
	}
	return o, nil
}

// readEntries splits the lines of `order` into entries. lines[0] is the line of the `order:` key, whose number is keyLine.
func (o *orderText) readEntries(order node, lines []string, keyLine int) error {
	var parsed Config
	if !order.empty() {
		if err := parsed.readOrder(order); err != nil {
			return err
		}
	}
	items := slices.DeleteFunc(slices.Clone(order.Content), func(item *yaml.Node) bool { return (node{Node: item}).empty() })
	if order.Style == yaml.FlowStyle || len(items) == 0 {
		o.keyComments = commentsIn(lines)
		for i, item := range items {
			o.entries = append(o.entries, entryText{OrderEntry: parsed.Order[i], lines: []string{"- " + spell(item)}})
		}
		return nil
	}
	o.keyComments = commentsIn(lines[:1])
	o.indent = strings.Repeat(" ", order.Column-1)
	var filler []string
	for i, line := range lines[1:] {
		line = strings.TrimPrefix(line, o.indent)
		next := len(o.entries)
		switch {
		case isFiller(line):
			filler = append(filler, line)
			continue
		case next < len(items) && strings.HasPrefix(line, "-") && items[next].Line <= keyLine+i+2:
			o.entries = append(o.entries, entryText{OrderEntry: parsed.Order[next], comments: filler, lines: []string{line}})
		case next > 0:
			last := &o.entries[next-1]
			last.lines = append(append(last.lines, filler...), line)
		}
		filler = nil
	}
	if len(o.entries) < len(items) {
		return order.errorf("its layout is too unusual to edit safely; begin each entry on the line of its dash")
	}
	return nil
}

func isFiller(line string) bool {
	line = strings.TrimSpace(line)
	return line == "" || line == "..." || strings.HasPrefix(line, "#")
}

// commentPattern finds a line's YAML comment, ignoring any # inside quotes.
var commentPattern = regexp.MustCompile(`^(?:"[^"]*"|'[^']*'|[^"'])*?(?:^|\s)(#.*)$`)

func commentsIn(lines []string) (comments []string) {
	for _, line := range lines {
		if found := commentPattern.FindStringSubmatch(line); found != nil {
			comments = append(comments, found[1])
		}
	}
	return comments
}

// spell formats a YAML value on one line, without its comments.
func spell(value *yaml.Node) string {
	encoded, _ := yaml.Marshal(bare(value)) // it has just been decoded
	return strings.TrimSpace(string(encoded))
}

func bare(value *yaml.Node) *yaml.Node {
	if value.Kind == yaml.AliasNode {
		return &yaml.Node{Kind: yaml.ScalarNode, Value: "*" + value.Value}
	}
	copied := &yaml.Node{Kind: value.Kind, Tag: value.Tag, Value: value.Value, Style: value.Style}
	if len(value.Content) > 0 {
		copied.Style = yaml.FlowStyle
	}
	for _, child := range value.Content {
		copied.Content = append(copied.Content, bare(child))
	}
	return copied
}

func (o *orderText) String() string {
	key := o.margin + "order:"
	if len(o.entries) == 0 {
		key += " []"
	}
	if len(o.keyComments) > 0 {
		key += "  " + strings.Join(o.keyComments, "  ")
	}
	lines := append(slices.Clone(o.before), key)
	for _, e := range o.entries {
		for _, line := range slices.Concat(e.comments, e.lines) {
			lines = append(lines, strings.TrimRight(o.indent+line, " "))
		}
	}
	return strings.Join(append(lines, o.after...), "\n") + "\n"
}
