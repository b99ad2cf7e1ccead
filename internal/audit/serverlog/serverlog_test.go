package serverlog

import (
	"strings"
	"testing"
)

const cycle = "Process 1 waits for ShareLock on transaction 7; blocked by process 2.\n\tProcess 2 waits for ExclusiveLock on tuple (0,1) of relation 9; blocked by process 1.\n" +
	"\tProcess 1: UPDATE t\n\tProcess 2: DELETE FROM t"

func TestProcessIn(t *testing.T) {
	for prefix, want := range map[string]uint32{
		"2026-12-30 07:00:00.123 UTC [812] app@shop ":             812,
		"2026-12-30 07:00:00 UTC:10.0.0.7(5432):app@shop:[812]:":  812,
		"2026-12-30 07:00:00 UTC [812-3] app@shop ":               812,
		"Dec 30 07:00:00 db postgres[812]: [5] user=app,db=shop ": 812,
		"2026-12-30 07:00:00 +01 pid=812,client=10.0.0.7 ":        812,
		"2026-12-30 07:00:00 UTC ":                                0,
	} {
		if got := processIn([]byte(prefix)); got != want {
			t.Errorf("%q: got %d, want %d", prefix, got, want)
		}
	}
}

// FuzzRead requires that nothing panics, and that whatever is reported is a cycle.
func FuzzRead(f *testing.F) {
	f.Add("[2] LOG:  statement: BEGIN\n[2] LOG:  execute s: UPDATE t\n[1] ERROR:  deadlock detected\n[1] DETAIL:  " + cycle + "\n[1] CONTEXT:  tuple (0,1) in \"t\"\n")
	f.Add(`2026-12-30 07:00:00.123 UTC,"u","d",1,"",s,1,"",,,,ERROR,40P01,"deadlock detected","` + cycle + "\",,,,\"\"\n")
	f.Add(`{"timestamp":"","pid":1,"error_severity":"ERROR","state_code":"40P01","detail":"` + strings.ReplaceAll(cycle, "\n\t", `\n`) + `"}`)
	f.Add(`[{"textPayload":"DETAIL:  ` + strings.ReplaceAll(cycle, "\n\t", `\n`) + `"}]`)
	f.Fuzz(func(t *testing.T, log string) {
		in, err := Open(strings.NewReader(log))
		if err != nil {
			return
		}
		found := int64(0)
		counts, _ := Read(in, func(d *LoggedDeadlock) {
			if found++; len(d.Parties) < 2 {
				t.Errorf("%+v is no cycle", d)
			}
		})
		if counts.Deadlocks != found {
			t.Errorf("%d were counted, and %d reported", counts.Deadlocks, found)
		}
	})
}
