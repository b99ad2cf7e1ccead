package report

import (
	"cmp"
	"encoding/json"
	"io"
	"net/url"
	"os"
	"strings"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/callsite"
	"pglockorder/internal/sql/fix"
)

// The parts of SARIF 2.1.0 that are written.
type (
	sarifLog struct {
		Schema  string     `json:"$schema"`
		Version string     `json:"version"`
		Runs    []sarifRun `json:"runs"`
	}
	sarifRun struct {
		Tool struct {
			Driver struct {
				Name  string      `json:"name"`
				Rules []sarifRule `json:"rules"`
			} `json:"driver"`
		} `json:"tool"`
		Results []sarifResult `json:"results"`
	}
	sarifRule struct {
		ID store.FindingKind `json:"id"`
	}
	sarifResult struct {
		RuleID       store.FindingKind `json:"ruleId"`
		Level        string            `json:"level"`
		Message      sarifMessage      `json:"message"`
		Locations    []sarifLocation   `json:"locations"`
		Related      []sarifLocation   `json:"relatedLocations,omitempty"`
		Fingerprints map[string]string `json:"partialFingerprints"`
	}
	sarifLocation struct {
		Physical struct {
			Artifact struct {
				URI string `json:"uri"`
			} `json:"artifactLocation"`
			Region struct {
				StartLine int `json:"startLine"`
			} `json:"region"`
		} `json:"physicalLocation"`
		ID      int           `json:"id,omitempty"`
		Message *sarifMessage `json:"message,omitempty"`
	}
	sarifMessage struct {
		Text string `json:"text"`
	}
)

// SARIF writes the report for code scanning tools. They need a file for each result, so a finding without a call site is
// placed on line 1 of the file named by fallback.
func SARIF(w io.Writer, r *predict.Report, fallback string) error {
	run := sarifRun{Results: []sarifResult{}}
	run.Tool.Driver.Name = "pglockorder"
	run.Tool.Driver.Rules = []sarifRule{}
	for _, f := range r.Findings {
		if f.Note != "" {
			continue // GitHub would show what a baseline accepts as an open alert, even if it were marked as suppressed
		}
		// GitHub tells alerts apart only by primaryLocationLineHash, and findings without a call site share their line.
		fingerprints := map[string]string{"pglockorder/v1": f.ID, "primaryLocationLineHash": f.ID + ":1"}
		result := sarifResult{RuleID: f.Kind, Level: "note", Fingerprints: fingerprints}
		if f.Severity == store.Error {
			result.Level = "error"
		}
		result.Message.Text = Finding(f)
		result.Locations = []sarifLocation{locationOf(PlaceOf(f), fallback)}
		result.Related = sitesOf(f.Remedy)
		run.Results = append(run.Results, result)
		run.Tool.Driver.Rules = store.Union(run.Tool.Driver.Rules, []sarifRule{{f.Kind}}, len(r.Findings))
	}
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(sarifLog{Schema: "https://json.schemastore.org/sarif-2.1.0.json", Version: "2.1.0", Runs: []sarifRun{run}})
}

func locationOf(place callsite.Location, fallback string) (location sarifLocation) {
	location.Physical.Artifact.URI = relativeURI(cmp.Or(place.File, fallback))
	location.Physical.Region.StartLine = max(1, place.Line)
	return location
}

// sitesOf marks each site of a fix whose file is known, with what to do there.
func sitesOf(r event.Remedy) (locations []sarifLocation) {
	for _, change := range fix.Sites(r.Changes) {
		if place := callsite.Of(change.Statement); place.File != "" {
			location := locationOf(place, "")
			location.ID = len(locations) + 1
			location.Message = &sarifMessage{strings.Join(fix.Lines(event.Remedy{Changes: []event.Change{change}}), "\n")}
			locations = append(locations, location)
		}
	}
	return locations
}

// relativeURI makes a path relative to the repository's root, which it takes to be the working directory. It also drops a
// leading slash, because Rails' Marginalia writes paths within the project as /app/....
func relativeURI(path string) string {
	if root, err := os.Getwd(); err == nil {
		path = strings.TrimPrefix(path, root+"/")
	}
	return (&url.URL{Path: strings.TrimLeft(path, "/")}).String()
}
