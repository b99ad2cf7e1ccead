package lock

// WaitTime says when a claim can wait for another transaction. The rules, the audit and the explanations of deadlocks all
// use Claim.Waits, so that they cannot disagree.
type WaitTime uint8

// The values of WaitTime.
const (
	NeverWaits     WaitTime = iota // NOWAIT, SKIP LOCKED or a try-lock
	WaitsToUpgrade                 // a subquery has locked the rows, so only a stronger mode can wait
	WaitsAtCommit                  // a deferred check
	WaitsNow
)

// Waits says when the claim can wait.
func (c *Claim) Waits() WaitTime {
	switch {
	case c.NoWait:
		return NeverWaits
	case c.Deferred:
		return WaitsAtCommit
	case c.Sequence == Fed:
		return WaitsToUpgrade
	}
	return WaitsNow
}

// IsJudged reports whether the rules check the claim when its statement is sent.
func (c *Claim) IsJudged() bool {
	waits := c.Waits()
	return (waits == WaitsNow || waits == WaitsToUpgrade) && c.Origin.Traits().Judged
}
