// Package test plays real clients through real proxies to a real PostgreSQL.
package test

import (
	"fmt"
	"os"
	"testing"

	"go.uber.org/goleak"

	"pglockorder/internal/testbed"
)

func TestMain(m *testing.M) {
	code := testbed.Main(m)
	if err := goleak.Find(); code == 0 && err != nil {
		fmt.Fprintln(os.Stderr, err)
		code = 1
	}
	os.Exit(code)
}

const seats = `CREATE TABLE seats (id int PRIMARY KEY, holder text); INSERT INTO seats SELECT generate_series(1, 20);`

// enforceSeats is the config that most tests want.
const enforceSeats = "mode: enforce\norder: [seats]\n"

func book(seat int) string {
	return fmt.Sprintf("UPDATE seats SET holder = 'someone' WHERE id = %d", seat)
}
