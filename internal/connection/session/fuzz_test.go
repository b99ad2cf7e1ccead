package session

import (
	"bytes"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"
)

var fuzzedSQL = []string{
	"BEGIN", "COMMIT", "ROLLBACK", "SAVEPOINT s", "RELEASE s", "ROLLBACK TO s", "COMMIT AND CHAIN", "DISCARD ALL", "SET search_path = x", "",
	"UPDATE t SET id = 3 WHERE id = 2", "DELETE FROM t WHERE id = $1", "SELECT id FROM t FOR UPDATE", "SELECT pg_advisory_lock(1)",
	"SELECT pg_advisory_unlock(1)", "SELECT pg_try_advisory_lock(2)", "PREPARE a AS DELETE FROM t WHERE id = $1", "EXECUTE a (1)", "COPY t FROM STDIN",
	"TRUNCATE t", "LOCK t", "SELECT 1; TRUNCATE t; COMMIT", "BEGIN; DELETE FROM t WHERE id = 2; DELETE FROM t WHERE id = 1", "'",
}

// fuzzedMessage turns two bytes into a message of either side. Replies need not fit the requests.
func fuzzedMessage(kind, n byte) (m pgproto3.Message, fromClient bool) {
	sql, name, other := fuzzedSQL[int(n)%len(fuzzedSQL)], []string{"", "a"}[n>>7], []string{"", "a"}[n&1]
	messages := []pgproto3.Message{
		&pgproto3.Query{String: sql}, &pgproto3.Parse{Name: name, Query: sql},
		&pgproto3.Bind{DestinationPortal: name, PreparedStatement: other, Parameters: [][]byte{{'0' + n%4}}},
		&pgproto3.Execute{Portal: name}, &pgproto3.Describe{ObjectType: "SP"[n&1], Name: name}, &pgproto3.Close{ObjectType: "SP"[n&1], Name: name},
		&pgproto3.Sync{}, &pgproto3.Flush{}, &pgproto3.CopyData{Data: []byte{n}}, &pgproto3.CopyDone{}, &pgproto3.FunctionCall{},

		&pgproto3.ReadyForQuery{TxStatus: "ITE"[n%3]}, &pgproto3.CommandComplete{CommandTag: []byte([]string{"DELETE 1", "SELECT 2", "ROLLBACK", ""}[n%4])},
		&pgproto3.ErrorResponse{Severity: "ERROR", Code: []string{"55P03", "34000"}[n&1]}, &pgproto3.ParseComplete{}, &pgproto3.BindComplete{},
		&pgproto3.CloseComplete{}, &pgproto3.NoData{}, &pgproto3.DataRow{Values: [][]byte{{'0' + n%4}}}, &pgproto3.PortalSuspended{},
		&pgproto3.CopyInResponse{}, &pgproto3.ParameterDescription{ParameterOIDs: []uint32{uint32(n)}}, &pgproto3.NoticeResponse{},
	}
	const clients = 11
	return messages[int(kind)%len(messages)], int(kind)%len(messages) < clients
}

// FuzzSession checks that no order of messages makes the state machine panic, and that in shadow it changes no byte.
func FuzzSession(f *testing.F) {
	f.Add([]byte{0, 0, 12, 0, 11, 1, 1, 11, 2, 2, 3, 0, 6, 0, 14, 0, 15, 0, 12, 0, 11, 1, 0, 22, 13, 1, 11, 2}, []byte("Q\x00\x00\x00\x06;\x00"))
	f.Add([]byte{0, 21, 16, 0, 16, 0, 14, 0, 15, 0, 18, 1, 13, 0, 11, 0, 0, 18, 20, 0, 8, 0, 6, 0, 9, 0}, []byte("B\x00\x00\x00\x05\x00E\xff\xff\xff\xff"))
	s := offlineServer(f)
	f.Fuzz(func(t *testing.T, moves, garbage []byte) {
		for _, role := range []string{"shadowed", "enforced"} {
			d, sent := drive(s, role), map[bool][]byte{}
			for i := 0; i+1 < len(moves); i += 2 {
				m, fromClient := fuzzedMessage(moves[i], moves[i+1])
				data, _ := m.Encode(nil)
				cut := int(moves[i+1]) % len(data)
				d.feed(data[:cut], fromClient)
				d.feed(data[cut:], fromClient)
				sent[fromClient] = append(sent[fromClient], data...)
			}
			d.feed(garbage, true)
			relayed, panicked := d.output.ToServer, d.planner.off
			if d.Close(); panicked {
				t.Fatal("it panicked")
			}
			if role == "shadowed" && (!bytes.Equal(d.output.ToClient, sent[false]) || !bytes.HasPrefix(relayed, sent[true]) || !bytes.HasPrefix(garbage, relayed[len(sent[true]):])) {
				t.Fatalf("sent %q and %q, but relayed %q and %q", sent[true], sent[false], relayed, d.output.ToClient)
			}
		}
	})
}
