// Package baseline reads and writes the baseline file, which lists the out-of-order steps that a team has accepted. It
// compares a report with that list, so that only new problems fail a check.
package baseline

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"regexp"
	"strings"

	"github.com/google/renameio/v2"

	"pglockorder/config"
	"pglockorder/internal/audit/filelock"
	"pglockorder/internal/audit/migrate"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
)

const (
	formatName    = "pglockorder baseline"
	formatVersion = 2
)

// A Baseline is the contents of a baseline file. It holds no counts or times, so that it diffs well in version control.
type Baseline struct {
	Format  string `json:"format"`
	Version int    `json:"version"`
	// Order and Families are the lock order and the schema families of the report that the baseline was made from.
	Order    *predict.Order `json:"order,omitempty"`
	Families [][]string     `json:"families,omitempty"`
	// Accepted lists findings by id: advice that would fail under --fail-on possible, and errors carried over from a
	// baseline of format version 1.
	Accepted []AcceptedFinding `json:"accepted,omitempty"`
	Steps    []AcceptedStep    `json:"steps,omitempty"`
}

// An AcceptedFinding is a finding that is accepted by its id. The other details are for whoever reviews the file.
type AcceptedFinding struct {
	ID      string            `json:"id"`
	Kind    store.FindingKind `json:"kind"`
	Summary string            `json:"summary"`
	// FromVersionOne marks an error that a baseline of version 1 accepted. It stays until the baseline is pruned.
	FromVersionOne bool `json:"from_version_1,omitempty"`
}

// An AcceptedStep is an entry of the baseline. If Gate names a table, the step is accepted only while its transaction holds
// a lock in that table.
type AcceptedStep struct {
	event.Step
	Gate string `json:"gate,omitempty"`
}

// HasSteps is false for a baseline that has not been updated since format version 1, and so only accepts findings by id.
func (b *Baseline) HasSteps() bool { return !migrate.BaselineAcceptsErrorsByID(b.Version) }

// Gates gives the gate of each step, or "".
func (b *Baseline) Gates() map[event.Step]string {
	gates := make(map[event.Step]string, len(b.Steps))
	for _, entry := range b.Steps {
		gates[entry.Step] = entry.Gate
	}
	return gates
}

// lastComma matches a trailing comma after the last step, which JSON forbids. Reports print steps with a comma, ready to
// paste, so Load tolerates it.
var lastComma = regexp.MustCompile(`},\s*]\s*}\s*$`)

// Load reads a baseline file of any version.
func Load(path string) (*Baseline, error) {
	data, err := config.ReadFile(path)
	if err != nil {
		return nil, err
	}
	b := &Baseline{}
	data = lastComma.ReplaceAll(bytes.TrimPrefix(data, []byte("\ufeff")), []byte("}]}"))
	switch err := json.Unmarshal(data, b); {
	case b.Version > formatVersion:
		return nil, fmt.Errorf("%s has format version %d, from a newer pglockorder; this one reads up to %d", path, b.Version, formatVersion)
	case err != nil:
		return nil, fmt.Errorf("%s is not JSON in UTF-8 (%w); repair it, or remove it and run with --update-baseline", path, err)
	case b.Format != formatName:
		return nil, fmt.Errorf("%s is not a pglockorder baseline", path)
	}
	b.Order = cmp.Or(b.Order, &predict.Order{})
	for i := range b.Accepted {
		b.Accepted[i].FromVersionOne = b.Accepted[i].FromVersionOne || !b.HasSteps()
	}
	return b, nil
}

// LoadToEnforce is Load for enforce mode, which lets the baseline's steps through. It refuses format version 1, which has no
// steps.
func LoadToEnforce(path string) (*Baseline, error) {
	b, err := Load(path)
	if err == nil && !b.HasSteps() {
		return nil, fmt.Errorf("%s has format version 1, which lists no steps for enforce to spare; upgrade it with pglockorder check --update-baseline", path)
	}
	return b, err
}

// Line returns an entry as one line of JSON, as it appears in the file.
func Line(entry AcceptedStep) string { return strings.TrimSpace(string(encode(entry, ""))) }

func encode[T any](value T, indent string) []byte {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetIndent("", indent)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value) // these types cannot fail
	return text.Bytes()
}

// Save replaces a baseline file atomically. Each step has a line of its own.
func (b *Baseline) Save(path string) error {
	head := *b
	head.Steps = nil
	text := bytes.TrimSuffix(encode(&head, "  "), []byte("\n}\n"))
	lines := make([]string, len(b.Steps))
	for i, entry := range b.Steps {
		lines[i] = "\n    " + Line(entry)
	}
	return renameio.WriteFile(filelock.Target(path), fmt.Appendf(text, ",\n  \"steps\": [%s\n  ]\n}\n", strings.Join(lines, ",")), 0o644)
}
