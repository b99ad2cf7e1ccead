// Package model tries the lock model as applications would, through real proxies on a real PostgreSQL.
package model

import (
	_ "embed"
	"io"
	"net/http"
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

// news returns the "action rule" of the violations counted since the last call, over so many runs of one transaction.
func (y *tally) news(t *testing.T, runs int) string {
	// This is asked for hundreds of times, and compressing it would be most of the tests' work.
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+y.proxy.Admin+"/metrics", nil)
	testbed.Must(t, err)
	request.Header.Set("Accept-Encoding", "identity")
	response, err := http.DefaultClient.Do(request)
	testbed.Must(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	testbed.Must(t, err)
	counts := map[string]int{}
	for line := range strings.Lines(string(body)) {
		if strings.HasPrefix(line, "pglockorder_violations_total{") {
			parts := strings.Split(line, `"`) // the labels are action, rule and table
			n, _ := strconv.Atoi(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]))
			counts[parts[1]+" "+parts[3]] += n
		}
	}
	var risen []string
	for kind, n := range counts {
		if n -= y.counts[kind]; n%runs != 0 {
			risen = append(risen, kind+" in some runs")
		} else if n > 0 {
			risen = append(risen, kind)
		}
	}
	if y.counts = counts; len(risen) == 0 {
		return "quiet"
	}
	slices.Sort(risen)
	return strings.Join(risen, ", ")
}
