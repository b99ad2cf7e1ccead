package testbed

import (
	"bytes"
	"context"
	"net"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Away returns the database as it would be across a network with some round trip.
func (db *Database) Away(t testing.TB, roundTrip time.Duration) *Database {
	t.Helper()
	away := *db
	if roundTrip == 0 {
		return &away
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	Must(t, err)
	away.Addr = listener.Addr().String()
	ctx, stop := context.WithCancel(context.Background())
	var relays sync.WaitGroup
	t.Cleanup(func() {
		stop()
		listener.Close()
		relays.Wait()
	})
	relays.Go(func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			relays.Go(func() { relaySlowly(ctx, near, db.Addr, roundTrip) })
		}
	})
	return &away
}

func relaySlowly(ctx context.Context, near net.Conn, server string, roundTrip time.Duration) {
	defer near.Close()
	sleep(roundTrip) // TCP's handshake
	far, err := net.Dial("tcp", server)
	if err != nil {
		return
	}
	defer far.Close()
	defer context.AfterFunc(ctx, func() {
		near.Close()
		far.Close()
	})()
	var directions sync.WaitGroup
	directions.Go(func() { copySlowly(far, near, roundTrip/2) })
	directions.Go(func() { copySlowly(near, far, roundTrip/2) })
	directions.Wait()
}

// copySlowly delays each piece by the same time, however many are on their way. The end of the stream is delayed too.
func copySlowly(to, from net.Conn, delay time.Duration) {
	type piece struct {
		data []byte
		due  time.Time
	}
	pieces := make(chan piece, 1024)
	go func() {
		defer close(pieces)
		buffer := make([]byte, 32<<10)
		for err := error(nil); err == nil; {
			var n int
			n, err = from.Read(buffer)
			pieces <- piece{bytes.Clone(buffer[:n]), time.Now().Add(delay)}
		}
	}()
	for p := range pieces {
		sleep(time.Until(p.due))
		if _, err := to.Write(p.data); err != nil {
			from.Close()
		}
	}
	_ = to.(*net.TCPConn).CloseWrite() // the other side may have gone
}

// sleep is more exact than time.Sleep, which an idle program rounds up to a millisecond.
func sleep(length time.Duration) {
	for end := time.Now().Add(length); time.Now().Before(end); {
		timeout := unix.NsecToTimeval(max(0, time.Until(end).Nanoseconds()))
		_, _ = unix.Select(0, nil, nil, nil, &timeout) // a signal ends it early
	}
}
