package lock

import (
	"fmt"
	"slices"
	"strings"
)

// A BodySite says where a lock is taken when the client's own statement does not take it: in a function, a trigger or a row
// security policy. It belongs to the plan of one client statement. All executions of that plan share it, and never change
// it.
type BodySite struct {
	Trigger  string `json:"trigger,omitempty"`
	Policy   string `json:"policy,omitempty"`
	Function string `json:"function,omitempty"`
	Line     int    `json:"line,omitempty"`
	// May is set unless the lock is sure to be taken, given that the client's statement succeeds and the row exists.
	May bool `json:"may,omitempty"`

	// Reached is set if the body is sure to run the statement that takes the lock, so that May is only about its rows.
	Reached bool `json:"-"`
	// Strengthens is set if the lock is the statement's own, and the trigger only makes it stronger.
	Strengthens bool `json:"-"`
	// Undone is set if an error surely follows, so that the lock is not held afterwards.
	Undone   bool     `json:"-"`
	Branches []Branch `json:"-"` // sorted by Choice
}

// A Branch says that a site is reached only by some arms of one IF or CASE.
type Branch struct {
	Choice int    // numbers the IFs and CASEs of a plan
	Arms   uint64 // one bit for each
}

// InBody reports whether a function, a trigger or a policy takes the lock, rather than the client's statement itself. Like
// Excludes and String, it may be called on a nil site.
func (s *BodySite) InBody() bool { return s != nil && !s.Strengthens }

// Excludes reports whether two sites of one plan are in different arms of one IF or CASE, so that only one is reached.
func (s *BodySite) Excludes(other *BodySite) bool {
	if s == nil || other == nil {
		return false
	}
	for own, others := s.Branches, other.Branches; len(own) > 0 && len(others) > 0; {
		switch {
		case own[0].Choice == others[0].Choice && own[0].Arms&others[0].Arms == 0:
			return true
		case own[0].Choice <= others[0].Choice:
			own = own[1:]
		default:
			others = others[1:]
		}
	}
	return false
}

// maxBranches bounds the branches of a site, since every execution compares them. The earliest are dropped.
const maxBranches = 32

// AddBranches records further IF or CASE arms that must be taken to reach the site. Call it only before the site is shared.
func (s *BodySite) AddBranches(more ...Branch) {
	all := slices.Concat(s.Branches, more)
	slices.SortFunc(all, func(a, b Branch) int { return a.Choice - b.Choice })
	s.Branches = all[max(0, len(all)-maxBranches):]
}

// String gives, for example, "trigger touch, function touch_parent, line 3".
func (s *BodySite) String() string {
	if s == nil {
		return ""
	}
	var parts []string
	for _, part := range [][2]string{{"trigger", s.Trigger}, {"policy", s.Policy}, {"function", s.Function}} {
		if part[1] != "" {
			parts = append(parts, part[0]+" "+part[1])
		}
	}
	if s.Line > 0 {
		parts = append(parts, fmt.Sprint("line ", s.Line))
	}
	return strings.Join(parts, ", ")
}
