// Package audit_test tries the audit, and the commands that present it, on a real PostgreSQL.
package audit_test

import (
	"encoding/json"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/testbed"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

const shop = `
CREATE TABLE a (id int PRIMARY KEY, n int DEFAULT 0); INSERT INTO a SELECT generate_series(1, 9);
CREATE TABLE b (LIKE a INCLUDING ALL); INSERT INTO b TABLE a;
CREATE TABLE c (LIKE a INCLUDING ALL); INSERT INTO c TABLE a;
CREATE TABLE d (LIKE a INCLUDING ALL); INSERT INTO d TABLE a;
CREATE TABLE e (LIKE a INCLUDING ALL); INSERT INTO e TABLE a;
CREATE TABLE users (LIKE a INCLUDING ALL, email text UNIQUE); INSERT INTO users SELECT id, 0, 'u' || id FROM a;
CREATE TABLE orders (id serial PRIMARY KEY, user_id int REFERENCES users, n int); INSERT INTO orders (user_id) VALUES (1), (1), (2);
CREATE TABLE items (order_id int REFERENCES orders ON DELETE CASCADE, sku int, n int, PRIMARY KEY (order_id, sku));
INSERT INTO items VALUES (1, 1), (1, 2), (2, 1), (2, 2);
CREATE TABLE carts (LIKE a INCLUDING ALL); INSERT INTO carts TABLE a;
CREATE TABLE products (LIKE a INCLUDING ALL); INSERT INTO products TABLE a;
CREATE TABLE cart_lines (cart int REFERENCES carts, product int REFERENCES products);
CREATE TABLE notes (id serial PRIMARY KEY, user_id int REFERENCES users DEFERRABLE INITIALLY DEFERRED);`

// expand splits a transaction into statements, and spells out the short forms: "a1" updates row 1 of a, and "@1" takes advisory lock 1.
func expand(transaction string) []string {
	statements := strings.Split(transaction, "; ")
	for i, s := range statements {
		if key, advisory := strings.CutPrefix(s, "@"); advisory {
			statements[i] = "SELECT pg_advisory_xact_lock(" + key + ")"
		} else if !strings.Contains(s, " ") {
			statements[i] = "UPDATE " + s[:len(s)-1] + " SET n = n + 1 WHERE id = " + s[len(s)-1:]
		}
	}
	return statements
}

// script is SQL that runs transactions one after another.
func script(transactions ...string) (sql string) {
	for _, transaction := range transactions {
		sql += "BEGIN;\n" + strings.Join(expand(transaction), ";\n") + ";\nCOMMIT;\n"
	}
	return sql
}

var (
	ring    = script("a1; b1", "b1; c1", "c1; a1")
	inOrder = script("a1; b1", "b1; c1", "a1; c1")
)

func ofKind(r predict.Report, kind store.FindingKind) []predict.Finding {
	return slices.DeleteFunc(slices.Clone(r.Findings), func(f predict.Finding) bool { return f.Kind != kind })
}

func only(t *testing.T, r predict.Report, kind store.FindingKind) predict.Finding {
	t.Helper()
	found := ofKind(r, kind)
	if len(found) != 1 {
		t.Fatalf("want one %s, got %+v", kind, r.Findings)
	}
	return found[0]
}

// run runs the program, which must exit with a status, and returns all that it wrote.
func run(t *testing.T, status int, args ...string) string {
	t.Helper()
	return finish(t, status, exec.CommandContext(t.Context(), testbed.Binary(t), args...))
}

func finish(t *testing.T, status int, command *exec.Cmd) string {
	t.Helper()
	output, err := command.CombinedOutput()
	if command.ProcessState.ExitCode() != status {
		t.Fatalf("%q: %v, want status %d\n%s", command.Args[1:], err, status, output)
	}
	return string(output)
}

func reportOf(t *testing.T, sources ...string) (r predict.Report) {
	t.Helper()
	testbed.Must(t, json.Unmarshal([]byte(run(t, 0, append([]string{"report", "--format", "json"}, sources...)...)), &r))
	return r
}

func read(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	testbed.Must(t, err)
	return string(content)
}
