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
	"pglockorder/proxy"
)

// A prediction says how the audit's findings compare with a scenario's marks.
type prediction string

const (
	right      prediction = ""
	missed     prediction = "missed"
	onlyAdvice prediction = "only advice"
	falseAlarm prediction = "a false alarm"
)

// isCorrect reports whether the scenario is code that nothing should be said against.
func (s *scenario) isCorrect() bool {
	return !s.Deadlocks && !slices.ContainsFunc(s.Steps, func(step scenarioStep) bool { return step.Violates != "" })
}

// expectPrediction checks what the audit makes of the clients when they never overlap.
func (s *scenario) expectPrediction(t *testing.T, how style) {
	findings := s.playAloneOn(t, testbed.NewDatabase(t, s.Schema), how, nil).Report().Findings
	if got := s.judgePrediction(findings); got != right {
		t.Errorf("the prediction is %s; the findings are %+v", got, findings)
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

// playAloneOn runs the clients one after another through a proxy with no config. Each gets a new copy of the database,
// always under the same name, since the audit keeps databases apart.
func (s *scenario) playAloneOn(t *testing.T, template *testbed.Database, how style, recorder proxy.SuiteRecorder) *testbed.Proxy {
	byClient := map[int][]move{}
	for _, m := range s.moves(t, template, how) {
		byClient[m.client] = append(byClient[m.client], m)
	}
	template.Admin.Close()
	maintenance := *template
	maintenance.Name = "postgres"
	p := maintenance.Proxy(t, "")
	admin := p.Connect(t)
	if recorder != nil {
		p.InProcess.Record(recorder)
	}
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
	return p
}
