package event

import (
	"fmt"
	"strings"

	"pglockorder/policy/lock"
)

// A Step is a statement that asks for a lock while its transaction holds another. It is what a baseline accepts.
// Tables go by their bare names, so that a step is the same in every tenant's schema.
type Step struct {
	Statement string    `json:"statement"` // its gist
	Wants     string    `json:"wants"`
	Mode      lock.Mode `json:"mode"`
	Holding   string    `json:"holding"`
	HeldMode  lock.Mode `json:"held_mode"`
}

// maxGist bounds a step's statement. Steps are in users' files, so it must never change.
const maxGist = 800

// NewStep returns the step of a statement with some gist.
func NewStep(gist string, wants, held Claim) Step {
	return Step{Statement: ClipGist(gist), Wants: wants.Name, Mode: wants.Mode, Holding: held.Name, HeldMode: held.Mode}
}

// ClipGist gives a gist as a step has it.
func ClipGist(gist string) string {
	if len(gist) <= maxGist+len(" ...") {
		return strings.ToValidUTF8(gist, "?")
	}
	return Clip(gist, maxGist)
}

func (s Step) String() string {
	return fmt.Sprintf("%s (%s) while holding %s (%s): %s", s.Wants, s.Mode, s.Holding, s.HeldMode, s.Statement)
}
