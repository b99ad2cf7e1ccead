package event

import (
	"fmt"
	"strings"

	"pglockorder/policy/lock"
)

// A Step is a statement that asks for a lock while its transaction holds another. It is what a baseline accepts.
// Tables go by their bare names, so that a step is the same in every tenant's schema.
type Step struct {
	Statement string    `json:"statement"` // its short form
	Wants     string    `json:"wants"`
	Mode      lock.Mode `json:"mode"`
	Holding   string    `json:"holding"`
	HeldMode  lock.Mode `json:"held_mode"`
}

// maxShortForm bounds the length of a step's statement. Users' baselines hold the clipped text, so this must never change.
const maxShortForm = 800

// NewStep returns the step in which a statement, given by its short form, asks for wants while held is held.
func NewStep(shortForm string, wants, held LockKind) Step {
	return Step{Statement: ClipShortForm(shortForm), Wants: wants.Name, Mode: wants.Mode, Holding: held.Name, HeldMode: held.Mode}
}

// ClipShortForm cuts a short form to the length that a Step stores. A text that has been clipped already is not cut again.
func ClipShortForm(shortForm string) string {
	if len(shortForm) <= maxShortForm+len(" ...") {
		return strings.ToValidUTF8(shortForm, "?")
	}
	return Clip(shortForm, maxShortForm)
}

func (s Step) String() string {
	return fmt.Sprintf("%s (%s) while holding %s (%s): %s", s.Wants, s.Mode, s.Holding, s.HeldMode, s.Statement)
}
