package explain

import (
	_ "embed"
	"fmt"
	"slices"
	"strings"
	"testing"

	"pglockorder/policy/lock"
)

//go:embed testdata/details.txt
var details string

func TestDetailIsReadInEveryLanguage(t *testing.T) {
	const table = 16395
	kinds := map[waitKind]string{rowWait: "row", tupleWait: "tuple", advisoryWait: "advisory", tableWait: "table"}
	for _, sample := range strings.Split(details, "\n== ")[1:] {
		heading, detail, _ := strings.Cut(sample, "\n")
		got, _, _ := strings.Cut(heading, " ")
		for _, e := range ParseDetail(detail, "") {
			got += fmt.Sprintf(" %d:%s", e.PID, kinds[e.kind])
			if e.kind == tableWait && (e.mode != lock.AccessShare || !slices.Contains(e.numbers, table)) {
				t.Errorf("%s: the wait for a table is read as %+v", heading, e)
			}
		}
		if got != heading {
			t.Errorf("got %s, want %s", got, heading)
		}
	}
}
