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

	"pglockorder/internal/audit/filelock"

	"github.com/google/renameio/v2"
)

const (
	formatName    = "pglockorder state"
	formatVersion = 3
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

// A File is a state file that this process may write. If its path is empty, writing to it does nothing.
type File struct {
	path  string
	claim io.Closer
}

// Own opens a state file for exclusive use, and returns its contents. It is for a proxy, which keeps overwriting the file
// and would erase what anyone else added.
func Own(path string) (*File, *State, error) { return open(path, filelock.Exclusive) }

// Share opens a state file for calls to Add. Other processes may share it at the same time.
func Share(path string) (*File, error) {
	file, _, err := open(path, filelock.Shared)
	return file, err
}

// open locks and loads a state file. It creates the file if it is missing, so that a bad path is reported at the start.
func open(path string, mode filelock.Sharing) (*File, *State, error) {
	if path == "" {
		return &File{}, NewState(), nil
	}
	path = filelock.Target(path)
	claim, err := filelock.Claim(path, mode)
	if errors.Is(err, filelock.ErrInUse) {
		return nil, nil, fmt.Errorf("%s: %w; give each proxy a state file of its own, and merge them with pglockorder report", path, err)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("cannot create or lock %s: %w", path, err)
	}
	var state *State
	err = filelock.Update(path, func() error {
		state, err = Load(path)
		if errors.Is(err, fs.ErrNotExist) {
			state = NewState()
			return state.Save(path)
		}
		return err
	})
	if err != nil {
		return nil, nil, errors.Join(err, claim.Close())
	}
	return &File{path, claim}, state, nil
}

// Replace writes a state in place of what the file holds.
func (f *File) Replace(s *State) error {
	if f.path == "" {
		return nil
	}
	return s.Save(f.path)
}

// Add reads the file again, merges s into its contents, and writes it back.
func (f *File) Add(s *State) error {
	if f.path == "" {
		return nil
	}
	return filelock.Update(f.path, func() error {
		kept, err := Load(f.path)
		if errors.Is(err, fs.ErrNotExist) { // the suite may have cleaned its folder
			return s.Save(f.path)
		}
		if err != nil {
			return err
		}
		kept.Merge(s)
		return kept.Save(f.path)
	})
}

// Close lets other processes have the file.
func (f *File) Close() {
	if f.claim != nil {
		_ = f.claim.Close() // nothing was written to it
	}
}

// Write encodes the state. Texts and edges go one at a time, so that a large state needs little extra memory.
func (s *State) Write(w io.Writer) error {
	r := row{places: map[string]int{}, dictionary: []string{}}
	for _, e := range s.Edges {
		r.write(e) // this pass only builds the dictionary, which comes before the edges in the file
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
	path = filelock.Target(path)
	trial, err := os.CreateTemp(filepath.Dir(path), ".pglockorder-trial")
	if err != nil {
		return err
	}
	if err := errors.Join(trial.Close(), os.Remove(trial.Name())); err != nil {
		return err
	}
	// A file that is itself a mount point, as in a container, cannot be replaced by a rename. Making a hard link to it from
	// its folder fails with EXDEV, which detects that without changing the file.
	err = os.Link(path, trial.Name())
	if err == nil {
		return os.Remove(trial.Name())
	}
	if errors.Is(err, syscall.EXDEV) {
		return fmt.Errorf("%s is a mount point, which cannot be replaced", path)
	}
	return nil
}
