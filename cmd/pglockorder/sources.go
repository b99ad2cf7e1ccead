package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"runtime/debug"
	"strings"
	"time"

	"pglockorder/config"
	"pglockorder/internal/audit/aftermath"
	"pglockorder/internal/audit/serverlog"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/ui/admin"
)

// sources are the audits that report and suggest merge.
type sources struct {
	TokenFile string   `placeholder:"FILE" help:"The admin token, for URLs that need it."`
	Since     since    `placeholder:"WHEN" help:"Leave out what was last seen before this: an age such as 36h, or a date."`
	Sources   []string `arg:"" name:"source" help:"A state file, an admin URL such as http://127.0.0.1:9433, or a PostgreSQL log. - is standard input."`

	pipes map[string]*bufio.Reader
}

// since is a time, given as an age or a date.
type since time.Time

func (s *since) UnmarshalText(text []byte) error {
	if age, err := time.ParseDuration(string(text)); err == nil && age >= 0 {
		*s = since(time.Now().Add(-age))
		return nil
	}
	for _, layout := range []string{time.DateOnly, time.RFC3339} {
		if at, err := time.Parse(layout, string(text)); err == nil {
			*s = since(at)
			return nil
		}
	}
	return fmt.Errorf("%q is neither an age such as 36h nor a date such as 2026-01-31", text)
}

// merge reads all the sources. It tells each one's blind spots to note, which may be nil.
func (s *sources) merge(ctx context.Context, note func(source string, spots []store.BlindSpot)) (merged *store.State, err error) {
	// These commands keep nearly all that they read, and soon exit.
	debug.SetGCPercent(400)
	s.pipes = map[string]*bufio.Reader{}
	var token string
	if s.TokenFile != "" {
		token, err = config.ReadToken(s.TokenFile)
		if err != nil {
			return nil, &config.Error{Where: "--token-file", Problem: err.Error()}
		}
	}
	names := s.names()
	var logs []string
	for i, source := range s.Sources {
		state, err := s.load(ctx, source, token)
		switch {
		case err != nil:
			return nil, err
		case state == nil:
			logs = append(logs, source)
			continue
		case note != nil:
			note(names[i], state.BlindSpots(time.Time(s.Since)))
		}
		if merged == nil {
			merged = state
		} else {
			merged.Merge(state)
		}
	}
	if merged == nil {
		merged = store.NewState()
		merged.Widen()
	}
	merged.Forget(time.Time(s.Since))
	return merged, s.addLogs(merged, logs)
}

// load reads a state. It returns nil if the source is a log, which can be read only once the states are known.
func (s *sources) load(ctx context.Context, source, token string) (state *store.State, err error) {
	if strings.Contains(source, "://") {
		return admin.FetchState(ctx, source, token)
	}
	err = s.read(source, func(in *bufio.Reader) (err error) {
		if start, _ := in.Peek(4096); store.MayBeState(start) {
			state, err = store.Read(in)
		}
		return err
	})
	if errors.Is(err, fs.ErrNotExist) && strings.Contains(source, ":") {
		err = fmt.Errorf("%w; for a running proxy, write http://%s", err, source)
	}
	return state, err
}

// read lends the text of a file to some work. A pipe stays open, and where the work has left it.
func (s *sources) read(source string, work func(*bufio.Reader) error) error {
	in := s.pipes[source]
	if in == nil {
		file := os.Stdin
		var err error
		if source != "-" {
			if file, err = os.Open(source); err != nil {
				return err
			}
		}
		if in, err = serverlog.Open(file); err != nil {
			return fmt.Errorf("%s: %w", source, err)
		}
		if info, err := file.Stat(); err == nil && info.Mode().IsRegular() && source != "-" {
			defer file.Close()
		} else {
			s.pipes[source] = in
		}
	}
	if err := work(in); err != nil {
		return fmt.Errorf("%s: %w", source, err)
	}
	return nil
}

// addLogs adds the deadlocks of some logs to a state. Rotation leaves files with no message, so it is enough that one has some.
func (s *sources) addLogs(state *store.State, logs []string) error {
	if len(logs) == 0 {
		return nil
	}
	debug.SetGCPercent(100) // little of a log is kept
	digest := aftermath.New(state, time.Time(s.Since))
	var unreadable []error
	for _, source := range logs {
		err := s.read(source, func(in *bufio.Reader) error {
			counts, err := serverlog.Read(in, digest.Add)
			digest.AddCounts(counts)
			return err
		})
		if errors.Is(err, serverlog.ErrNoMessages) {
			unreadable = append(unreadable, fmt.Errorf("%w; if it is meant as a state file, it is damaged", err))
		} else if err != nil {
			return err
		}
	}
	if len(unreadable) == len(logs) {
		return errors.Join(unreadable...)
	}
	for _, err := range unreadable {
		fmt.Fprintf(os.Stderr, "pglockorder: %v\n", err)
	}
	digest.Finish()
	return nil
}

// names lists the sources, without the token that a URL may hold.
func (s *sources) names() (names []string) {
	for _, source := range s.Sources {
		if address, err := url.Parse(source); err == nil && address.User != nil {
			address.User = nil
			source = address.String()
		}
		names = append(names, source)
	}
	return names
}
