package check

import (
	"context"
	"fmt"
	"os"

	"pglockorder/config"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/prove"
	"pglockorder/internal/audit/scratch"
	"pglockorder/internal/audit/store"
)

// startRecording prepares for --prove, so that what would stop it is reported before the suite runs.
func (s *Suite) startRecording(ctx context.Context) (stop func(), err error) {
	switch {
	case !s.Prove && s.Proofs != "":
		return nil, &config.Error{Where: "--proofs", Problem: "it goes with --prove"}
	case !s.Prove && s.level() == predict.Proved:
		return nil, &config.Error{Where: "--fail-on proved", Problem: "it goes with --prove"}
	case !s.Prove:
		return func() {}, nil
	case s.Proofs != "":
		if err := os.MkdirAll(s.Proofs, 0o700); err != nil {
			return nil, &config.Error{Where: "--proofs", Problem: err.Error()}
		}
	}
	if s.recording, err = prove.Record(ctx, s.Config.Upstream.Copy()); err != nil {
		return nil, &config.Error{Where: "--prove", Problem: err.Error()}
	}
	return func() {
		if err := s.recording.Close(); err != nil {
			fmt.Fprintf(os.Stderr, "pglockorder check: some databases named %s... are left, which the next --prove drops: %v\n", scratch.Prefix, err)
		}
	}, nil
}

// prove tries the predictions that the baseline does not accept, and adds the results to the state. An interrupted run proves nothing.
func (s *Suite) prove(ctx context.Context, seen *store.State) error {
	if s.recording == nil || ctx.Err() != nil {
		return nil
	}
	r := predict.Analyse(seen)
	if !s.UpdateBaseline {
		s.loaded.Judge(r, predict.Possible)
	}
	proofs, err := s.recording.Prove(ctx, prove.Job{Report: r, SavepointDepth: s.Config.SavepointDepth, Directory: s.Proofs, Progress: os.Stderr})
	for id, proof := range proofs {
		seen.AddProof(id, proof)
	}
	return err
}
