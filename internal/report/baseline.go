package report

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/google/renameio/v2"

	"pglockorder/config"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
)

const (
	baselineFormat  = "pglockorder baseline"
	baselineVersion = 1
)

// A Baseline is the errors that a team has accepted. It holds nothing that changes from run to run, so that it diffs well.
type Baseline struct {
	Format   string     `json:"format"`
	Version  int        `json:"version"`
	Accepted []accepted `json:"accepted"`
}

// Only the id is compared. The rest is for whoever reviews the file.
type accepted struct {
	ID      string     `json:"id"`
	Kind    store.Kind `json:"kind"`
	Summary string     `json:"summary"`
}

// NewBaseline accepts some findings.
func NewBaseline(findings []predict.Finding) *Baseline {
	b := &Baseline{baselineFormat, baselineVersion, []accepted{}}
	for _, f := range findings {
		b.Accepted = append(b.Accepted, accepted{f.ID, f.Kind, f.Summary})
	}
	slices.SortFunc(b.Accepted, func(a, b accepted) int { return cmp.Compare(a.ID, b.ID) })
	return b
}

// LoadBaseline reads a baseline file.
func LoadBaseline(path string) (*Baseline, error) {
	data, err := config.ReadFile(path)
	if err != nil {
		return nil, err
	}
	b := &Baseline{}
	switch err := json.Unmarshal(bytes.TrimPrefix(data, []byte("\ufeff")), b); {
	case b.Version > baselineVersion:
		return nil, fmt.Errorf("%s has format version %d, from a newer pglockorder; this one reads up to %d", path, b.Version, baselineVersion)
	case err != nil:
		return nil, fmt.Errorf("%s is not JSON in UTF-8 (%w); repair it, or remove it and run with --update-baseline", path, err)
	case b.Format != baselineFormat:
		return nil, fmt.Errorf("%s is not a pglockorder baseline", path)
	}
	return b, nil
}

// Save replaces a baseline file atomically.
func (b *Baseline) Save(path string) error {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(b); err != nil {
		return err
	}
	return renameio.WriteFile(path, text.Bytes(), 0o644)
}

// Unaccepted returns the findings that the baseline lacks.
func (b *Baseline) Unaccepted(findings []predict.Finding) []predict.Finding {
	ids := map[string]bool{}
	for _, a := range b.Accepted {
		ids[a.ID] = true
	}
	return slices.DeleteFunc(slices.Clone(findings), func(f predict.Finding) bool { return ids[f.ID] })
}
