// Package tape records a test suite's statements, with their values, so that they can be played again.
package tape

import (
	"bufio"
	"encoding/gob"
	"errors"
	"io"
	"os"
	"sync"

	"pglockorder/internal/event"
	"pglockorder/internal/sql/lexer"
)

// MaxBytes bounds a tape. Once it is full, or one Run exceeds maxRunBytes, nothing further is recorded.
const MaxBytes = 1 << 30

// A Run is one transaction. If the session holds a session-level advisory lock, it is all that the session sends until it
// lets go of that. A transaction of several statements always has its BEGIN and its end, even if the client sent none.
type Run struct {
	Session  int
	Database int // the number that Listen was given
	// Settings are the statements that put a new session into the state that this one began the run in.
	Settings   []string
	Statements []Sent
	// Closes is set, on a Run without statements, when the session has ended.
	Closes bool
}

// A Sent is one statement, with what became of it.
type Sent struct {
	SQL         string
	Parameters  []Cell
	CopyData    []byte
	Fingerprint event.Fingerprint
	Verb        lexer.Verb
	Rows        int64  // from its command tag; negative if that has no count
	Error       string // its SQLSTATE, if it failed
	// Returned has the first rows of its result, if the server may have made up values for them.
	Returned [][]Cell
}

// A Cell is a parameter, or a value of a result.
type Cell struct {
	Data         []byte
	Type         uint32 // 0 unless the client has declared it
	Binary, Null bool
}

// A Tape is a file of runs, in the order in which they ended. The file has no name, so it goes however the program ends.
type Tape struct {
	mu             sync.Mutex
	file           *os.File
	buffer         *bufio.Writer
	encoder        *gob.Encoder
	bytes          int
	sessions       int
	isCut, isEnded bool
	templates      map[string]string // by database
}

// New makes an empty tape. The caller must close it.
func New() (*Tape, error) {
	file, err := os.CreateTemp("", "pglockorder-tape-")
	if err != nil {
		return nil, err
	}
	buffer := bufio.NewWriter(file)
	return &Tape{file: file, buffer: buffer, encoder: gob.NewEncoder(buffer), templates: map[string]string{}}, os.Remove(file.Name())
}

// Close frees the file.
func (t *Tape) Close() { _ = t.file.Close() }

// IsCut reports whether the recording has stopped before the suite's end.
func (t *Tape) IsCut() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.isCut
}

func (t *Tape) cut() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.isCut = true
}

func (t *Tape) add(run Run, bytes int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.isEnded {
		return
	}
	t.bytes += bytes
	t.isCut = t.isCut || t.bytes > MaxBytes || t.encoder.Encode(run) != nil
}

// Play calls each for every run, with its number, until that returns false. It ends the recording.
func (t *Tape) Play(each func(number int, run *Run) bool) error {
	t.mu.Lock()
	t.isEnded = true
	err := t.buffer.Flush()
	t.mu.Unlock()
	if err != nil {
		return err
	}
	decoder := gob.NewDecoder(bufio.NewReader(io.NewSectionReader(t.file, 0, 4*MaxBytes)))
	for number := 0; ; number++ {
		var run Run
		if err := decoder.Decode(&run); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if !each(number, &run) {
			return nil
		}
	}
}
