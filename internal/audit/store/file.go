package store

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
	"syscall"

	"github.com/google/renameio/v2"
)

const (
	formatName    = "pglockorder state"
	formatVersion = 2
	// maxFileSize is well above what the limits of a State allow.
	maxFileSize = 512 << 20
)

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
		err = state.Save(path)
		if err != nil {
			err = fmt.Errorf("cannot create %s: %w", path, err)
		}
	}
	return state, err
}

// Write encodes the state. Texts and edges go one at a time, so that a large state needs little extra memory.
func (s *State) Write(w io.Writer) error {
	r := row{version: formatVersion, places: map[string]int{}, dictionary: []string{}}
	for _, e := range s.Edges {
		r.write(e) // only for the dictionary, which comes first
	}
	head, err := json.Marshal(struct {
		*State
		Dictionary []string `json:"dictionary"`
	}{s, r.dictionary})
	if err != nil {
		return err
	}
	out := bufio.NewWriter(w)
	_, _ = out.Write(head[:len(head)-len("}")]) // Flush reports any failure
	_, _ = out.WriteString(`,"texts":{`)
	encoder := json.NewEncoder(out)
	separator := ""
	for _, id := range slices.Sorted(maps.Keys(s.Texts)) {
		fmt.Fprintf(out, `%s"%016x":`, separator, uint64(id))
		_, separator = encoder.Encode(s.Texts[id]), ","
	}
	_, _ = out.WriteString(`},"edges":[`)
	separator = ""
	for _, e := range s.Edges {
		r.write(e)
		_, _ = out.WriteString(separator)
		_, separator = encoder.Encode(&r.numbers), ","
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

// CanSave reports why Save would fail, as far as that can be told without touching the file.
func CanSave(path string) error {
	trial, err := os.CreateTemp(filepath.Dir(path), ".pglockorder-trial")
	if err != nil {
		return err
	}
	if err := errors.Join(trial.Close(), os.Remove(trial.Name())); err != nil {
		return err
	}
	// A file that is mounted by itself cannot be replaced, nor linked to from its folder.
	err = os.Link(path, trial.Name())
	if err == nil {
		return os.Remove(trial.Name())
	}
	if errors.Is(err, syscall.EXDEV) {
		return fmt.Errorf("%s is a mount point, which cannot be replaced", path)
	}
	return nil
}
