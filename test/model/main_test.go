// Package model tries the lock model as applications would, through real proxies on a real PostgreSQL.
package model

import (
	_ "embed"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"pglockorder/internal/testbed"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

var (
	//go:embed testdata/shop.sql
	shop string
	//go:embed testdata/shop.yaml
	shopOrder string
)

// expand spells out the shorthand table#id, which updates one row.
func expand(sql string) string {
	if table, id, short := strings.Cut(sql, "#"); short && !strings.Contains(table, " ") {
		return "UPDATE " + table + " SET n = 1 WHERE id = {" + id + "}"
	}
	return sql
}

// substitute replaces each {value} of a statement.
func substitute(sql string, replace func(value string) string) string {
	var text strings.Builder
	for {
		before, rest, found := strings.Cut(sql, "{")
		if text.WriteString(before); !found {
			return text.String()
		}
		end := strings.Index(rest, "}")
		if rest[0] == '\'' {
			end = strings.Index(rest, "'}") + 1
		}
		text.WriteString(replace(rest[:end]))
		sql = rest[end+1:]
	}
}

func inlined(sql string) string {
	return substitute(expand(sql), func(value string) string { return value })
}

// A tally follows a proxy's count of violations.
type tally struct {
	proxy  *testbed.Proxy
	counts map[string]int
}

// news returns the "action rule" of the violations counted since the last call.
func (t *tally) news() string {
	_, body := t.proxy.Get("/metrics")
	counts := map[string]int{}
	for line := range strings.Lines(body) {
		if strings.HasPrefix(line, "pglockorder_violations_total{") {
			parts := strings.Split(line, `"`) // the labels are action, rule and table
			n, _ := strconv.Atoi(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]))
			counts[parts[1]+" "+parts[3]] += n
		}
	}
	var risen []string
	for kind, n := range counts {
		if n > t.counts[kind] {
			risen = append(risen, kind)
		}
	}
	if t.counts = counts; len(risen) == 0 {
		return "quiet"
	}
	slices.Sort(risen)
	return strings.Join(risen, ", ")
}
