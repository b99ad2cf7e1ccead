package bench

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"pglockorder/internal/testbed"
)

// fortyColumns spells something for each column of the wide table.
func fortyColumns(format string) string {
	parts := make([]string, 40)
	for i := range parts {
		parts[i] = fmt.Sprintf(format, i)
	}
	return strings.Join(parts, ", ")
}

var ormSchema = `CREATE TABLE customers (id int PRIMARY KEY, ` + fortyColumns("billing_field_%02d int DEFAULT 0") + `);
	INSERT INTO customers SELECT generate_series(1, 100000);
	CREATE TABLE invoices (id int PRIMARY KEY, total int); INSERT INTO invoices SELECT generate_series(1, 100000), 0;
	CREATE UNLOGGED TABLE changes (id bigserial PRIMARY KEY, invoice int, total int);
	CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
		'BEGIN INSERT INTO changes (invoice, total) VALUES (NEW.id, NEW.total); RETURN NEW; END';
	CREATE TRIGGER note AFTER UPDATE ON invoices FOR EACH ROW EXECUTE FUNCTION note()`

func scriptWorkload(b *testing.B, name, protocol, script string) workload {
	path := testbed.WriteFile(b, name+".sql", "\\set id random(1, 99000)\n\\set trace random(1, 1000000000000)\n"+script)
	return workload{name + "-" + protocol + "-16", false, func(b *testing.B, r route) sample {
		return r.pgbench(b, nil, "-f", path, "-M", protocol, "-c", "16", "-j", "2", "-T", strconv.Itoa(seconds)).settled(b)
	}}
}

// ormTransaction selects and updates 40 quoted, aliased columns. Its %[1]s is a trace id, and its %[2]s a key.
var ormTransaction = []string{
	"BEGIN",
	"SELECT " + fortyColumns(`"Customer"."billing_field_%02d" AS "Customer_billing_%02[1]d"`) + ` FROM "customers" AS "Customer" WHERE "Customer"."id" = %[2]s` + ormComment,
	`UPDATE "customers" SET ` + fortyColumns(`"billing_field_%02d" = %[1]d`) + ` WHERE "id" = %[2]s` + ormComment,
	"COMMIT",
}

const ormComment = " /*action='update',controller='customers',traceparent='00-%[1]s-01'*/"

// ormExtended is not pgbench's, since that would make a parameter of the trace id.
func ormExtended(b *testing.B, r route) sample {
	const clients = 16
	var conns []*testbed.Conn
	for range clients {
		conns = append(conns, r.Connect(b))
		conns[len(conns)-1].Must("SELECT 1")
	}
	var mu sync.Mutex
	var result run
	var running sync.WaitGroup
	start, before := time.Now(), r.cpu(b)
	for client, c := range conns {
		running.Go(func() {
			defer c.Close()
			for time.Since(start) < time.Duration(seconds)*time.Second {
				began, trace, id := time.Now(), strconv.Itoa(rand.Int()), strconv.Itoa(1+rand.IntN(99000))
				c.Must(ormTransaction[0])
				c.Must(fmt.Sprintf(ormTransaction[1], trace, "$1"), id)
				c.Must(fmt.Sprintf(ormTransaction[2], trace, "$1"), id)
				c.Must(ormTransaction[3])
				mu.Lock()
				result.commits = append(result.commits, transaction{client, float64(time.Since(began).Microseconds()), float64(time.Since(start).Microseconds())})
				mu.Unlock()
			}
		})
	}
	running.Wait()
	result.cpu = r.cpu(b) - before
	return result.settled(b)
}

func ormWorkloads(b *testing.B) []workload {
	keys := make([]string, 1000)
	for i := range keys {
		keys[i] = strconv.Itoa(i + 1)
	}
	return []workload{
		scriptWorkload(b, "orm", "simple", fmt.Sprintf(strings.Join(ormTransaction, ";\n")+";", ":trace", ":id")),
		{"orm-extended-16", false, ormExtended},
		scriptWorkload(b, "audit-trigger", "prepared", "UPDATE invoices SET total = total + 1 WHERE id = :id;"),
		scriptWorkload(b, "in-list", "simple", "SELECT sum(total) FROM invoices WHERE id IN (:id, "+strings.Join(keys[1:], ", ")+");"),
	}
}
