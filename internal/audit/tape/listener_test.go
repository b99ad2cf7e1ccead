package tape

import (
	"strings"
	"testing"

	"pglockorder/wire"
)

func message(kind byte, body string) string { return string(wire.Append(nil, kind, body)) }

var (
	updated = message(wire.CommandComplete, "UPDATE 1\x00")
	failed  = message(wire.ErrorResponse, "C23505\x00\x00")
	idle    = message(wire.ReadyForQuery, "I")
	synced  = message(wire.Sync, "")
)

func execution(sql string) string {
	return message(wire.Parse, "\x00"+sql+"\x00\x00\x00") + message(wire.Bind, "\x00\x00\x00\x00\x00\x00\x00\x00") + message(wire.Execute, "\x00\x00\x00\x00\x00")
}

// runsOf feeds a listener a byte at a time, and spells its runs.
func runsOf(t *testing.T, fromClient, fromServer string) string {
	recording, err := New()
	if err != nil {
		t.Fatal(err)
	}
	defer recording.Close()
	l := recording.Listen(0, nil)
	for i := range len(fromClient) {
		l.FromClient([]byte{fromClient[i]})
	}
	l.ToClient([]byte(fromServer))
	l.Close()
	var text strings.Builder
	err = recording.Play(func(_ int, run *Run) bool {
		for _, sent := range run.Statements {
			text.WriteString(strings.TrimSuffix(sent.SQL, ";") + sent.Error + ",")
		}
		text.WriteString("|")
		return true
	})
	if err != nil {
		t.Fatal(err)
	}
	return text.String()
}

func TestRunsAreWholeTransactions(t *testing.T) {
	for _, c := range [][3]string{
		{message(wire.Query, "a; b\x00"), updated + updated + idle, "BEGIN,a,b,COMMIT,||"},
		{execution("a") + execution("b") + execution("c") + synced + execution("d") + synced, updated + failed + idle + updated + idle, "BEGIN,a,b23505,ROLLBACK,|d,||"},
		{message(wire.Query, "BEGIN; a\x00"), updated + updated + message(wire.ReadyForQuery, "T"), "BEGIN,a,ROLLBACK,||"},
		{message(wire.Query, "SELECT pg_advisory_lock(1)\x00") + execution("a") + synced, updated + idle + updated + idle, "SELECT pg_advisory_lock(1),a,||"},
	} {
		if got := runsOf(t, c[0], c[1]); got != c[2] {
			t.Errorf("got %s, want %s", got, c[2])
		}
	}
}

func FuzzListener(f *testing.F) {
	f.Add(execution("INSERT INTO t DEFAULT VALUES RETURNING id")+synced, message(wire.DataRow, "\x00\x01\x00\x00\x00\x017")+updated+idle)
	f.Fuzz(func(t *testing.T, fromClient, fromServer string) { runsOf(t, fromClient, fromServer) })
}
