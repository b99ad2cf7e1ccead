package model

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/testbed"
)

//go:embed testdata/spellings.txt
var spellings string

// A trial is a transaction, and what the rules make of it.
type trial struct {
	line       int
	want       string
	statements []string
}

// readTrials reads the format that spellings.txt describes.
func readTrials(db *testbed.Database) (trials []trial) {
	version := db.Version()
	has := map[string]bool{
		"15": version >= 15, "18": version >= 18,
		"icu": db.Admin.Value("SELECT collprovider FROM pg_collation WHERE collname = 'spoken'") == "i",
	}
	for n, line := range strings.Split(spellings, "\n") {
		if line == "" || line[0] == '#' {
			continue
		}
		want, sql, _ := strings.Cut(line, ": ")
		if feature, rest, needs := strings.Cut(want, "+ "); needs {
			if !has[feature] {
				continue
			}
			want = rest
		}
		add := func(want string, parts ...string) {
			trials = append(trials, trial{n + 1, want, strings.Split(strings.Join(parts, " ; "), " ; ")})
		}
		switch parts := strings.Split(sql, " < "); want {
		case "locks seat 5":
			add("reject row_order", "seats#6", sql)
			add("reject row_order", sql, "seats#4")
			add("quiet", "seats#4", sql, "seats#6", "seats#5")
		case "rising":
			low, high := parts[0], parts[0][:strings.Index(parts[0], "#")+1]+parts[1]
			add("quiet", low, high)
			add("reject row_order", high, low)
		default:
			add(want, sql)
		}
	}
	return trials
}

// A style sends a statement with its {values}.
type style func(t *testing.T, c *testbed.Conn, sql string) error

func asLiterals(_ *testing.T, c *testbed.Conn, sql string) error {
	if strings.HasSuffix(sql, "FROM STDIN") {
		return copyRow(c, sql)
	}
	_, err := c.Send(inlined(sql))
	return err
}

func copyRow(c *testbed.Conn, sql string) error {
	_, err := c.CopyFrom(context.Background(), strings.NewReader("900\n"), sql)
	return err
}

func asParameters(format int16) style {
	return func(t *testing.T, c *testbed.Conn, sql string) error {
		if strings.HasSuffix(sql, "FROM STDIN") {
			return copyRow(c, sql)
		}
		var values [][]byte
		sql = substitute(expand(sql), func(value string) string {
			if value[0] == '\'' {
				value = strings.ReplaceAll(value[1:len(value)-1], "''", "'")
			}
			values = append(values, []byte(value))
			return fmt.Sprint("$", len(values))
		})
		var types []uint32
		if format == 1 && len(values) > 0 {
			described, err := c.Prepare(t.Context(), "", sql, nil)
			if err != nil {
				return err
			}
			types = described.ParamOIDs
			values = toBinary(t, c, values, types)
		}
		return c.ExecParams(t.Context(), sql, values, types, []int16{format}, []int16{format}).Read().Err
	}
}

// toBinary has the server convert values.
func toBinary(t *testing.T, c *testbed.Conn, values [][]byte, types []uint32) [][]byte {
	list := "$1"
	for i := 2; i <= len(values); i++ {
		list += fmt.Sprint(", $", i)
	}
	result := c.ExecParams(t.Context(), "SELECT "+list, values, types, nil, []int16{1}).Read()
	testbed.Must(t, result.Err)
	return result.Rows[0]
}

func TestSpellings(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	proxy := db.Proxy(t, "mode: enforce\n"+shopOrder)
	c, found := proxy.Connect(t), tally{proxy: proxy}
	styles := map[string]style{"literals": asLiterals, "text": asParameters(0), "binary": asParameters(1)}
	for _, trial := range readTrials(db) {
		for name, send := range styles {
			c.Must("BEGIN")
			var err error
			sent := 0
			for ; err == nil && sent < len(trial.statements); sent++ {
				err = send(t, c, trial.statements[sent])
			}
			c.Must("ROLLBACK")
			c.Must("DISCARD ALL")
			failure, _ := errors.AsType[*pgconn.PgError](err)
			if rejects := strings.Contains(trial.want, "reject"); rejects && testbed.Code(failure) != "LK001" || !rejects && err != nil || sent < len(trial.statements) {
				t.Errorf("spellings.txt:%d, as %s: statement %d of %q gave %v", trial.line, name, sent, trial.statements, err)
			}
		}
		if got := found.news(t, len(styles)); got != trial.want {
			t.Errorf("spellings.txt:%d: %q gave %s, want %s", trial.line, trial.statements, got, trial.want)
		}
	}
}
