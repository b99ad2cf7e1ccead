package audit

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"
)

const (
	formatName    = "pglockorder state"
	formatVersion = 1
	// maxFileSize is well above what the limits of a State allow.
	maxFileSize = 512 << 20
)

// Read decodes a state. The error says what is wrong with it, for the caller to add its name.
func Read(r io.Reader) (*State, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxFileSize))
	if err != nil {
		return nil, err
	}
	stored := &State{}
	err = json.Unmarshal(data, stored)
	if err != nil {
		// A later format may fail to decode before its version is reached.
		var head struct {
			Format  string
			Version int
		}
		if json.Unmarshal(data, &head) != nil {
			return nil, fmt.Errorf("it is damaged (%w); restore it, or move it away to start afresh", err)
		}
		stored.Format, stored.Version = head.Format, head.Version
	}
	switch {
	case stored.Format != formatName:
		return nil, errors.New("it is not a pglockorder state file")
	case stored.Version > formatVersion:
		return nil, fmt.Errorf("it has format version %d, from a newer pglockorder; this one reads up to %d", stored.Version, formatVersion)
	case err != nil || !stored.sound():
		return nil, errors.New("it is damaged; restore it, or move it away to start afresh")
	}
	state := NewState()
	state.Merge(stored)
	return state, nil
}

func (s *State) sound() bool {
	badEdge := func(e *Edge) bool {
		return e == nil || len(e.Uses) == 0 || e.Column < 0 || e.Column > strings.Count(e.Key, keySeparator)
	}
	return s.Version > 0 && !hasNil(s.Applications) && !hasNil(s.Observations) && !hasNil(s.Gaps) && !slices.ContainsFunc(s.Edges, badEdge)
}

func hasNil[K comparable, V any](m map[K]*V) bool {
	return slices.Contains(slices.Collect(maps.Values(m)), nil)
}

// Load reads a state file.
func Load(path string) (*State, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	state, err := Read(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return state, nil
}

// Open is Load for a file that will be saved. It creates one that is missing, so that a bad path shows at once.
// An empty path gives an empty state.
func Open(path string) (*State, error) {
	if path == "" {
		return NewState(), nil
	}
	state, err := Load(path)
	if errors.Is(err, fs.ErrNotExist) {
		state = NewState()
		if err = state.Save(path); err != nil {
			err = fmt.Errorf("cannot create %s: %w", path, err)
		}
	}
	return state, err
}

// Write encodes the state, one edge at a time so that a large one needs little extra memory.
func (s *State) Write(w io.Writer) error {
	head := *s
	head.Edges = []*Edge{}
	text, err := json.Marshal(head)
	if err != nil {
		return err
	}
	out := bufio.NewWriter(w)
	_, _ = out.Write(text[:len(text)-len("]}")]) // Flush reports any failure
	encoder := json.NewEncoder(out)
	for i, e := range s.Edges {
		if i > 0 {
			_ = out.WriteByte(',')
		}
		if err := encoder.Encode(e); err != nil {
			return err
		}
	}
	_, _ = out.WriteString("]}\n")
	return out.Flush()
}

// Save replaces a state file atomically.
func (s *State) Save(path string) error {
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithPermissions(0o600), renameio.WithExistingPermissions())
	if err != nil {
		return err
	}
	defer file.Cleanup() //nolint:errcheck // it does nothing once the file is in place
	if err := s.Write(file); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}
