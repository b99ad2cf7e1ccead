package operations

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"pglockorder/internal/testbed"
)

// A breaker is the setting that decides who ends a cycle.
type breaker string

const (
	byServer breaker = "deadlock_timeout=100"
	byGuard  breaker = "deadlock_timeout=1h" // on a busy machine, the server could otherwise come first
)

// ring deadlocks one client of each proxy, and returns the victim's Detail.
func ring(t *testing.T, breaker breaker, proxies ...*testbed.Proxy) string {
	var clients []*testbed.Conn
	for i, p := range proxies {
		clients = append(clients, p.Connect(t, fmt.Sprint("application_name=party", i), string(breaker)))
		defer clients[i].Close()
		clients[i].Must(fmt.Sprintf("BEGIN; UPDATE seats /* took %d */ SET holder = 'private' WHERE id = %d", i, i+1))
	}
	var waits []*testbed.Pending
	for i, c := range clients {
		waits = append(waits, c.Start(fmt.Sprintf("UPDATE seats SET holder = 'private' WHERE id = %d; COMMIT", (i+1)%len(clients)+1)))
	}
	var details []string
	for _, wait := range waits {
		if failure := wait.Wait(); failure != nil {
			details = append(details, wait.Fails("40P01").Detail)
		}
	}
	if len(details) != 1 {
		t.Fatalf("there were %d victims", len(details))
	}
	return details[0]
}

func TestDeadlockAcrossReplicasIsExplainedInFull(t *testing.T) {
	db := testbed.NewDatabase(t, seats)
	config := "mode: guard\nadmin_token_file: " + testbed.WriteFile(t, "token", "shared") + "\n"
	replicas := []*testbed.Proxy{db.Proxy(t, config), db.Proxy(t, config), db.Proxy(t, config)}
	peers := []string{deadAddress(t), silentAddress(t), replicas[0].Admin, replicas[1].Admin, strings.Replace(replicas[2].Admin, "127.0.0.1", "localhost", 1)}
	for _, p := range replicas {
		p.Reload(config + "peers: [" + strings.Join(peers, ", ") + "]")
	}
	// On a busy machine a replica may miss its 80 ms.
	var detail string
	testbed.Eventually(t, "the replicas answer in time", func() bool {
		detail = ring(t, byGuard, replicas...)
		return !strings.Contains(detail, "not seen by this proxy")
	})
	testbed.Contains(t, detail, "(party0)", "(party1)", "(party2)", "/* took 0 */", "/* took 1 */", "/* took 2 */")
	testbed.Lacks(t, detail, "private", "a guess")
	testbed.Eventually(t, "the log has every key", func() bool {
		return slices.ContainsFunc(replicas, func(p *testbed.Proxy) bool {
			return slices.ContainsFunc(p.Events("deadlock"), func(e testbed.Event) bool {
				var keys []string
				for _, party := range e.Cycle {
					keys = append(keys, party.Holds.Key["id"]+">"+party.Wants.Key["id"])
				}
				slices.Sort(keys)
				return e.Source == "proxy" && slices.Equal(keys, []string{"1>2", "2>3", "3>1"})
			})
		})
	})
}

// distant returns an address that passes each question on to a replica after a network's delay.
func distant(t *testing.T, p *testbed.Proxy, delay time.Duration) string {
	forward := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: p.Admin})
	forward.ErrorLog = log.New(io.Discard, "", 0) // questions are dropped once another replica has answered
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		time.Sleep(delay)
		forward.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

// By the time that a distant replica copies its ledgers, its party has long committed.
func TestDistantReplicaExplainsAsSurelyAsANearOne(t *testing.T) {
	const delay = 30 * time.Millisecond
	db := testbed.NewDatabase(t, seats)
	config := "mode: guard\nadmin_token_file: " + testbed.WriteFile(t, "token", "shared") + "\n"
	a, b := db.Proxy(t, config), db.Proxy(t, config)
	a.Reload(config + "peers: [" + distant(t, b, delay) + "]")
	b.Reload(config + "peers: [" + distant(t, a, delay) + "]")
	var detail string
	testbed.Eventually(t, "the replica answers in time", func() bool {
		detail = ring(t, byGuard, a, b)
		return !strings.Contains(detail, "not seen by this proxy")
	})
	testbed.Contains(t, detail, "/* took 0 */", "/* took 1 */")
	testbed.Lacks(t, detail, "a guess")
}

func TestFailingPeersAreLoggedAndHoldNothingBack(t *testing.T) {
	db := testbed.NewDatabase(t, seats)
	dead, silent := deadAddress(t), silentAddress(t)
	withToken := func(token string) string { return "admin_token_file: " + testbed.WriteFile(t, "token", token) + "\n" }
	testbed.Eventually(t, "the refusal comes in time", func() bool {
		a, b := db.Proxy(t, withToken("alpha")), db.Proxy(t, withToken("beta"))
		a.Reload(withToken("alpha") + fmt.Sprintf("peers: [%s, %s, %s]", dead, silent, b.Admin))
		b.Reload(withToken("beta") + fmt.Sprintf("peers: [%s, %s, %s]", dead, silent, a.Admin))
		testbed.Contains(t, ring(t, byServer, a, b), "this transaction", "not seen by this proxy")
		a.Stop()
		b.Stop()
		complaints := append(a.Events("cannot ask a peer"), b.Events("cannot ask a peer")...)
		if len(complaints) != 1 {
			t.Fatalf("got the complaints %v", complaints)
		}
		// It was the question's own deadline that ended the wait, and not one of the transport's longer ones.
		testbed.Contains(t, complaints[0].Error, dead, silent)
		testbed.Lacks(t, complaints[0].Error, "timeout awaiting")
		return strings.Contains(complaints[0].Error, "admin token is wrong")
	})
}
