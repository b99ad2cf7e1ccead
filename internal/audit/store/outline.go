package store

import (
	"strings"

	"pglockorder/internal/event"
	"pglockorder/policy/lock"
)

// MaxOutline bounds the steps of an outline.
const MaxOutline = 256

// outlineCost is the bytes that each step of an outline is charged, against the limit on texts.
const outlineCost = 64

// An LockOutline is the locks of one kind of transaction, in the order in which it first takes them. Fixes are placed by it.
type LockOutline struct {
	Steps []OutlineStep `json:"steps"`
	// Autocommit is set if it is a single statement, without BEGIN.
	Autocommit bool `json:"autocommit,omitempty"`
}

// An OutlineStep is one lock of an outline.
type OutlineStep struct {
	Statement   TextID             `json:"text"`
	Fingerprint event.Fingerprint  `json:"fingerprint"`
	Table       string             `json:"table"`
	Mode        lock.Mode          `json:"mode"`
	Origin      lock.Origin        `json:"origin"`
	Through     lock.ForeignKeyTag `json:"through,omitempty"`
}

// AddOutline keeps the outline of the transaction whose text has an id, if that text has been kept.
func (s *State) AddOutline(transaction TextID, o *LockOutline) {
	if _, isKept := s.Texts[transaction]; isKept && s.Outlines[transaction] == nil {
		s.Outlines[transaction] = o
		s.textBytes += outlineCost * len(o.Steps)
	}
}

// bodyNote comes between the text of a statement and the function or trigger that takes one of its locks.
const bodyNote = "\n-- by way of "

// WithBody returns a statement's text with a note of the function or trigger that takes a lock.
func WithBody(statement string, via *lock.BodySite) string {
	return statement + bodyNote + via.String()
}

// CutBody undoes WithBody. The body is empty if the text has no such note.
func CutBody(text string) (statement, body string) {
	at := strings.LastIndex(text, bodyNote)
	if at < 0 {
		return text, ""
	}
	return text[:at], text[at+len(bodyNote):]
}
