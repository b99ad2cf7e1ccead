package clients

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"sync"
	"testing"
	"time"

	"pglockorder/internal/testbed"
)

// An order asks a client to give seats to a holder, in one transaction and in the order listed.
// Way names the part of the driver's API to use. The way "tour" is a fixed round of ordinary work instead.
type order struct {
	Way    string `json:"way"`
	Holder string `json:"holder"`
	Seats  []int  `json:"seats"`
}

// A reply has the fields of the error, if there was one, as the driver shows them.
type reply struct {
	Code, Message, Detail, Hint, Constraint string
	PID                                     int // of the server process, asked for afterwards
}

// A client is one connection of a driver. It fails only if the driver gave something other than the server's error.
type client func(order) (reply, error)

// A connector makes a client. The URL leads to the endpoint.
type connector func(t *testing.T, at testbed.Endpoint, url string) client

// refused is a client that could not log in.
func refused(err error) client { return func(order) (reply, error) { return reply{}, err } }

// program makes a client of a process that reads an order from each line, and writes a reply for each.
func program(command func(*testing.T) []string) connector {
	return func(t *testing.T, at testbed.Endpoint, url string) client {
		words := command(t)
		path, err := exec.LookPath(words[0])
		testbed.Must(t, err)
		process, stderr := at.Program(t, path, append(words[1:], url)...), &testbed.Log{}
		process.Stderr = stderr
		in, err := process.StdinPipe()
		testbed.Must(t, err)
		out, err := process.StdoutPipe()
		testbed.Must(t, err)
		testbed.Must(t, process.Start())
		wait := sync.OnceValue(process.Wait)
		t.Cleanup(func() { _ = wait() }) // the end of the test has killed it
		lines := bufio.NewReader(out)
		return func(o order) (r reply, err error) {
			defer time.AfterFunc(testbed.Timeout, func() { _ = process.Process.Kill() }).Stop()
			_ = json.NewEncoder(in).Encode(o) // if it has exited, reading says so
			line, err := lines.ReadBytes('\n')
			if err != nil {
				return r, fmt.Errorf("no reply: %w\n%s", errors.Join(err, wait()), stderr)
			}
			return r, json.Unmarshal(line, &r)
		}
	}
}

func (c client) must(t *testing.T, o order, code string) reply {
	t.Helper()
	r, err := c(o)
	testbed.Must(t, err)
	if r.Code != code {
		t.Fatalf("%v: got %+v, want SQLSTATE %q", o, r, code)
	}
	return r
}
