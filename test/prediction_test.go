package test

import (
	"context"
	"errors"
	"maps"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/testbed"
)

// A prediction says how the audit's findings compare with a scenario's marks.
type prediction string

const (
	right      prediction = ""
	missed     prediction = "missed"
	onlyAdvice prediction = "only advice"
	falseAlarm prediction = "a false alarm"
)

// mispredicted lists the scenarios that the audit is known to get wrong. Mending one fails the test until its line is removed.
var mispredicted = map[string]prediction{
	"conditional-before-trigger-strengthens": missed,
	"create-table-references":                missed,
	"cursor-locks-when-fetched":              missed,
	"drop-child-vs-reader":                   missed,
	"exclusion-constraint-single-inserts":    missed,
	"foreign-key-set-after-insert":           missed,
	"key-from-subquery":                      missed,
	"partition-of-vs-writer":                 missed,
	"transfer-locks-only-its-sender":         missed,
	"upsert-crosses-set-null":                missed,
	"wants-names-a-finished-statement":       missed,
	"writers-attach-partitions-with-fk":      missed,

	"cursor-locks-when-fetched-fixed":   falseAlarm,
	"joined-lock-two-sort-orders-fixed": falseAlarm,
	"omitted-foreign-keys-lock-nothing": falseAlarm,
}

// isCorrect reports whether the scenario is code that nothing should be said against.
func (s *scenario) isCorrect() bool {
	return !s.Deadlocks && !slices.ContainsFunc(s.Steps, func(step scenarioStep) bool { return step.Violates != "" })
}

// expectPrediction checks what the audit makes of the clients when they never overlap.
func (s *scenario) expectPrediction(t *testing.T, name string, how style) {
	findings := s.playAlone(t, how).Findings
	if got, want := s.judgePrediction(findings), mispredicted[name]; got != want {
		t.Errorf("the prediction is %q, want %q; the findings are %+v", got, want, findings)
	}
}

func (s *scenario) judgePrediction(findings []predict.Finding) prediction {
	var predicted, asError, fails bool
	for _, f := range findings {
		fails = fails || f.FailsAt(predict.Likely)
		if f.Kind == store.PotentialDeadlock {
			predicted = true
			asError = asError || f.Severity == store.Error
		}
	}
	switch {
	case s.Deadlocks && s.Predicted != "no" && !predicted:
		return missed
	case s.Deadlocks && s.Predicted == "" && !asError:
		return onlyAdvice
	case !s.isCorrect() || slices.Contains(s.Tolerates, string(store.PotentialDeadlock)):
		return right
	case fails || predicted && len(s.Tolerates) == 0:
		return falseAlarm
	}
	return right
}

// playAlone runs the clients one after another through a proxy with no config. Each gets a new copy of the database,
// always under the same name, since the audit keeps databases apart.
func (s *scenario) playAlone(t *testing.T, how style) predict.Report {
	template := testbed.NewDatabase(t, s.Schema)
	byClient := map[int][]move{}
	for _, m := range s.moves(t, template, how) {
		byClient[m.client] = append(byClient[m.client], m)
	}
	template.Admin.Close()
	maintenance := *template
	maintenance.Name = "postgres"
	p := maintenance.Proxy(t, "")
	admin := p.Connect(t)
	name := template.Name + "_copy"

	ctx, cancel := context.WithTimeout(t.Context(), testbed.Timeout)
	defer cancel()
	for _, client := range slices.Sorted(maps.Keys(byClient)) {
		admin.Must("CREATE DATABASE " + name + " TEMPLATE " + template.Name)
		c := p.Connect(t, "dbname="+name, "application_name="+string(rune('a'+client)))
		for _, m := range byClient[client] {
			// Alone, a step may fail where it otherwise would not.
			err := m.send(ctx, c)
			if _, refused := errors.AsType[*pgconn.PgError](err); !refused {
				testbed.Must(t, err)
			}
		}
		c.Must("ROLLBACK")
		c.Close()
		admin.Must("DROP DATABASE " + name + " WITH (FORCE)")
	}
	return p.Report()
}
