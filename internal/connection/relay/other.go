//go:build !linux

package relay

// New returns the best driver for this system.
func New(bool) (Driver, error) { return NewPortable(), nil }
