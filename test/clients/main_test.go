// Package clients runs real drivers and migration tools through the proxy. The script "run" installs them.
package clients

import (
	"os"
	"testing"

	"pglockorder/internal/testbed"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

// installed returns the path that the script "run" put in a variable.
func installed(t *testing.T, variable string) string {
	t.Helper()
	path := os.Getenv(variable)
	if path == "" {
		t.Fatalf("%s is not set: run these tests with make test-clients", variable)
	}
	return path
}
