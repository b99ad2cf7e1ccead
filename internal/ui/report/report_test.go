package report

import (
	"bytes"
	"encoding/json"
	"encoding/xml"
	"io"
	"slices"
	"strings"
	"testing"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/testbed/offline"
)

// markup would break XML or JSON that was put together from strings.
const markup = `n <> 0 AND n & 1 = 1`

// sample has an error, whose statement at fault has a call site, and then a piece of advice.
func sample(t *testing.T) *predict.Report {
	const inOrder = "UPDATE t SET n = 1 WHERE id = 1; UPDATE u SET n = 1 WHERE id = 1"
	r := offline.Audit(offline.Schema(nil),
		inOrder,
		inOrder,
		"UPDATE u SET n = 1 WHERE id = 1; UPDATE t SET n = 2 WHERE id = 1 AND "+markup+" /*file='app/my%20jobs.rb',line='12'*/",
		"UPDATE v SET n = 1 WHERE id = 2; UPDATE v SET n = 1 WHERE id = 1",
	)
	if len(r.Findings) != 2 || len(r.Errors()) != 1 {
		t.Fatalf("the sample has %+v", r.Findings)
	}
	return r
}

func written(t *testing.T, write func(io.Writer) error) []byte {
	t.Helper()
	var out bytes.Buffer
	if err := write(&out); err != nil {
		t.Fatal(err)
	}
	return out.Bytes()
}

func TestTextGivesInFullWhatIsAskedFor(t *testing.T) {
	r := sample(t)
	failure, advice := r.Findings[0], r.Findings[1]
	for _, c := range []struct {
		detail                    Detail
		showsFailure, showsAdvice bool
	}{
		{Detail{}, true, false},
		{Detail{Advice: true}, true, true},
		{Detail{ID: advice.ID}, false, true},
	} {
		text := string(written(t, func(w io.Writer) error { return Text(w, r, c.detail) }))
		if strings.Contains(text, Finding(failure)) != c.showsFailure || strings.Contains(text, Finding(advice)) != c.showsAdvice {
			t.Errorf("%+v gives\n%s", c.detail, text)
		}
		if c.detail.ID == "" && !strings.HasPrefix(text, "1 error, 1 advisory finding.") {
			t.Errorf("%+v begins wrongly:\n%s", c.detail, text)
		}
	}
}

func TestJSONHasTheDocumentedFields(t *testing.T) {
	r := sample(t)
	var got struct {
		Findings []struct {
			ID, Kind, Severity, Evidence, Fix string
			Tables                            []string
		}
		Coverage struct{ Full int64 }
	}
	if err := json.Unmarshal(written(t, func(w io.Writer) error { return JSON(w, r) }), &got); err != nil {
		t.Fatal(err)
	}
	if len(got.Findings) != 2 || got.Coverage.Full != 16 {
		t.Fatalf("got %+v", got)
	}
	f := got.Findings[0]
	labels := []string{f.ID, f.Kind, f.Severity, f.Evidence}
	if !slices.Equal(labels, []string{r.Findings[0].ID, "potential_deadlock", "error", "likely"}) {
		t.Errorf("got %q", labels)
	}
	if !slices.Equal(f.Tables, []string{"t", "u"}) || !strings.HasPrefix(f.Fix, "Lock t before u") {
		t.Errorf("got %+v", f)
	}
}

func TestSARIFPutsEachFindingAtItsCallSite(t *testing.T) {
	r := sample(t)
	var log sarifLog
	if err := json.Unmarshal(written(t, func(w io.Writer) error { return SARIF(w, r, "deadlocks.json") }), &log); err != nil {
		t.Fatal(err)
	}
	type placed struct {
		level, uri string
		line       int
	}
	var got []placed
	for _, result := range log.Runs[0].Results {
		at := result.Locations[0].Physical
		got = append(got, placed{result.Level, at.Artifact.URI, at.Region.StartLine})
	}
	if want := []placed{{"error", "app/my%20jobs.rb", 12}, {"note", "deadlocks.json", 1}}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestJUnitFailsOnlyTheFailures(t *testing.T) {
	r := sample(t)
	var suite junitSuite
	if err := xml.Unmarshal(written(t, func(w io.Writer) error { return JUnit(w, r, r.Errors()) }), &suite); err != nil {
		t.Fatal(err)
	}
	if suite.Tests != 3 || suite.Failures != 1 || suite.Skipped != 1 {
		t.Fatalf("got %+v", suite)
	}
	failed := suite.Cases[1]
	if failed.File != "app/my jobs.rb" || failed.Line != 12 || failed.Failure == nil {
		t.Fatalf("got %+v", failed)
	}
	if failed.Failure.Text != Finding(r.Findings[0]) || !strings.Contains(failed.Failure.Text, "n <> ") {
		t.Errorf("the statement did not stay text:\n%s", failed.Failure.Text)
	}
}
