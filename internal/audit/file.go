package audit

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

const (
	formatName    = "pglockorder state"
	formatVersion = 1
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
