package session

import (
	"fmt"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/internal/event"
)

// An exchange is what a client sends, and what the server answers.
type exchange struct{ request, reply []byte }

func encode(messages ...pgproto3.Message) (out []byte) {
	for _, m := range messages {
		out, _ = m.Encode(out)
	}
	return out
}

func done(tag string, status byte) []byte {
	return encode(&pgproto3.CommandComplete{CommandTag: []byte(tag)}, &pgproto3.ReadyForQuery{TxStatus: status})
}

func simple(sql, tag string, status byte) exchange {
	return exchange{encode(&pgproto3.Query{String: sql}), done(tag, status)}
}

func (d *driven) play(exchanges []exchange) {
	for _, x := range exchanges {
		d.output.ToServer, d.output.ToClient = d.output.ToServer[:0], d.output.ToClient[:0]
		d.feed(x.request, true)
		d.feed(x.reply, false)
	}
}

var protocols = []string{"simple", "extended", "prepared"}

// transfer is a transaction shaped like pgbench's, with what has to be prepared for it.
func transfer(protocol string, id int) (prepare, run []exchange) {
	for i, step := range [][2]string{
		{"BEGIN;", "BEGIN"}, {"UPDATE t SET n = n + $1 WHERE id = $2;", "UPDATE 1"}, {"SELECT n FROM t WHERE id = $1;", "SELECT 1"},
		{"UPDATE u SET n = n + $1 WHERE id = $2;", "UPDATE 1"}, {"UPDATE v SET n = n + $1 WHERE id = $2;", "UPDATE 1"},
		{"INSERT INTO w (id, n) VALUES ($1, $2 + extract(day FROM CURRENT_TIMESTAMP));", "INSERT 0 1"}, {"END;", "COMMIT"},
	} {
		sql, tag, status, value := step[0], step[1], byte('T'), strconv.Itoa(id)
		if tag == "COMMIT" {
			status = 'I'
		}
		parse, bind := &pgproto3.Parse{Query: sql}, &pgproto3.Bind{Parameters: slices.Repeat([][]byte{[]byte(value)}, strings.Count(sql, "$"))}
		var x exchange
		switch protocol {
		case "simple":
			run = append(run, simple(regexp.MustCompile(`\$\d`).ReplaceAllString(sql, value), tag, status))
			continue
		case "extended":
			x = exchange{encode(parse), encode(&pgproto3.ParseComplete{})}
		default:
			parse.Name, bind.PreparedStatement = strconv.Itoa(i), strconv.Itoa(i)
			prepare = append(prepare, exchange{encode(parse, &pgproto3.Sync{}), encode(&pgproto3.ParseComplete{}, &pgproto3.ReadyForQuery{TxStatus: 'I'})})
		}
		run = append(run, exchange{
			append(x.request, encode(bind, &pgproto3.Describe{ObjectType: 'P'}, &pgproto3.Execute{}, &pgproto3.Sync{})...),
			slices.Concat(x.reply, encode(&pgproto3.BindComplete{}, &pgproto3.NoData{}), done(tag, status)),
		})
	}
	return prepare, run
}

func warm(t testing.TB, s *offlineHost, protocol string) *driven {
	d := drive(s, "enforced")
	t.Cleanup(d.Close)
	prepare, run := transfer(protocol, 1)
	d.play(slices.Concat(prepare, run, run, run, run))
	return d
}

func TestKnownStatementsAllocateNothing(t *testing.T) {
	s := offlineServer(t)
	for _, protocol := range protocols {
		d := warm(t, s, protocol)
		parses, analysed := s.shared.Plans.Parses(), s.shared.Auditor.Statements(event.Full)
		_, run := transfer(protocol, 98765)
		if allocations := testing.AllocsPerRun(999, func() { d.play(run) }); allocations > 0 && !isRacing() {
			t.Errorf("%s: %v allocations a transaction", protocol, allocations)
		}
		if more, full := s.shared.Plans.Parses()-parses, s.shared.Auditor.Statements(event.Full)-analysed; more > 0 || full != uint64(1000*len(run)) {
			t.Errorf("%s: %d more parses, %d statements analysed", protocol, more, full)
		}
	}
}

// ormRead selects 40 quoted, aliased columns, as an ORM does.
var ormRead = "SELECT " + strings.Repeat(`"Customer_table"."n" AS "Customer_billing_field", `, 40) +
	`id FROM t "Customer_table" WHERE id = 7 /*action='show',traceparent='00-4bf92f3577b34da6-01'*/`

func TestTriggersAndLongStatementsAllocateNothing(t *testing.T) {
	s := offlineServer(t)
	d := warm(t, s, "simple")
	run := []exchange{simple("UPDATE audited SET n = 1 WHERE id = 7", "UPDATE 1", 'I'), simple(ormRead, "SELECT 1", 'I')}
	d.play(slices.Repeat(run, 4))
	analysed := s.shared.Auditor.Statements(event.Full)
	if allocations := testing.AllocsPerRun(999, func() { d.play(run) }); allocations > 0 && !isRacing() {
		t.Errorf("%v allocations", allocations)
	}
	if full := s.shared.Auditor.Statements(event.Full) - analysed; full != 2000 {
		t.Errorf("%d statements analysed", full)
	}
}

// isRacing reports whether the race detector is on. Pools then drop what they are given.
func isRacing() bool {
	build, _ := debug.ReadBuildInfo()
	return slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// BenchmarkLongStatement is BenchmarkAnalysis for an ORM's SELECT.
func BenchmarkLongStatement(b *testing.B) {
	const batch = 100_000
	d := warm(b, offlineServer(b), "simple")
	run := []exchange{simple(ormRead, "SELECT 1", 'I')}
	for b.Loop() {
		for range batch {
			d.play(run)
		}
	}
	b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*batch), "ns/statement")
}

func TestParsingIsLeftToWhereItDelaysNobody(t *testing.T) {
	s := offlineServer(t)
	d := drive(s, "enforced")
	defer d.Close()
	d.FromClient(simple("SELECT 1; DELETE FROM t", "", 'I').request, &d.output)
	if !d.output.Slow || s.shared.Plans.Parses() > 0 || len(d.output.ToServer) > 0 {
		t.Fatalf("a call that may not block gave %+v, after %d parses", d.output, s.shared.Plans.Parses())
	}
	if d.Resume(true, &d.output); d.output.Slow || s.shared.Plans.Parses() != 2 || len(d.output.ToServer) == 0 {
		t.Fatalf("a call that may block gave %+v, after %d parses", d.output, s.shared.Plans.Parses())
	}
}

// BenchmarkAnalysis measures the state machine alone, in enforce with the audit on.
func BenchmarkAnalysis(b *testing.B) {
	s := offlineServer(b)
	for _, protocol := range protocols {
		b.Run(protocol, func(b *testing.B) {
			const batch = 100_000
			d := warm(b, s, protocol)
			_, run := transfer(protocol, 98765)
			for b.Loop() {
				for range batch {
					d.play(run)
				}
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*batch*len(run)), "ns/statement")
		})
	}
}

// BenchmarkGrowth gives the cost of a job as a multiple of that of one a tenth its size.
func BenchmarkGrowth(b *testing.B) {
	upsert := func(rows int) []exchange {
		var values []string
		for id := range rows {
			values = append(values, fmt.Sprintf("(%d, 0)", 1_000_000+id))
		}
		return []exchange{simple("INSERT INTO t VALUES "+strings.Join(values, ", ")+" ON CONFLICT (id) DO UPDATE SET n = 1", fmt.Sprint("INSERT 0 ", rows), 'I')}
	}
	locks := func(rows int) []exchange {
		exchanges := []exchange{simple("BEGIN", "BEGIN", 'T')}
		for id := range rows {
			exchanges = append(exchanges, simple(fmt.Sprint("UPDATE t SET n = 1 WHERE id = ", 1_000_000+id), "UPDATE 1", 'T'))
		}
		return append(exchanges, simple("COMMIT", "COMMIT", 'I'))
	}
	s := offlineServer(b)
	for name, jobs := range map[string][2][]exchange{"upsert of 10000": {upsert(1000), upsert(10_000)}, "100000 locks": {locks(10_000), locks(100_000)}} {
		b.Run(name, func(b *testing.B) {
			d := warm(b, s, "simple")
			cost := func(job []exchange, times int) float64 {
				runtime.GC()
				start := time.Now()
				for range times {
					d.play(job)
				}
				return float64(time.Since(start)) / float64(times)
			}
			var ratios []float64
			for b.Loop() {
				for range 11 {
					ratios = append(ratios, cost(jobs[1], 1)/cost(jobs[0], 10))
				}
			}
			slices.Sort(ratios)
			b.ReportMetric(ratios[len(ratios)/2], "x-a-tenth")
		})
	}
}
