package relay

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// A copier passes bytes on, and takes every few pieces through slow work.
type copier struct {
	toServer []byte
	pieces   int
	closed   bool
	moved    func()
}

func (c *copier) Start(func()) {}
func (c *copier) Close()       {}

func (c *copier) FromServer(data []byte, out *Output) { out.ToClient = append(out.ToClient, data...) }

func (c *copier) FromClient(data []byte, out *Output) {
	c.toServer, c.pieces = append(c.toServer, data...), c.pieces+1
	c.moved()
	c.Resume(c.pieces%50 != 0, out)
}

func (c *copier) ClientClosed(out *Output) {
	c.closed = true
	c.Resume(false, out)
}

func (c *copier) Resume(mayBlock bool, out *Output) {
	if mayBlock {
		out.ToServer, c.toServer = append(out.ToServer, c.toServer...), nil
	}
	out.Needs = Needs{Slow: len(c.toServer) > 0, Hangup: c.closed && len(c.toServer) == 0}
}

// narrowPair has small buffers, so that sends often fall short.
func narrowPair(t *testing.T) (ends [2]*net.UnixConn) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	for i, fd := range fds {
		file := os.NewFile(uintptr(fd), "")
		conn, fileErr := net.FileConn(file)
		if err = errors.Join(err, fileErr, file.Close()); err != nil {
			t.Fatal(err)
		}
		ends[i] = conn.(*net.UnixConn)
		if err := errors.Join(ends[i].SetWriteBuffer(4096), ends[i].SetDeadline(time.Now().Add(time.Minute))); err != nil {
			t.Fatal(err)
		}
	}
	return ends
}

func TestNoByteIsLostOrMoved(t *testing.T) {
	for _, name := range []string{"portable", "epoll", "io_uring"} {
		t.Run(name, func(t *testing.T) {
			driver, moved := NewPortable(), func() {}
			if name != "portable" {
				loops, err := newLoops(3, name == "io_uring")
				if err != nil {
					t.Fatal(err)
				}
				if name == "io_uring" && loops.all[0].batch.ring == nil {
					t.Log("io_uring is not allowed here, so this tests the fallback")
				}
				// Links change loops all the time.
				driver, moved = loops, func() { loops.active.Store(1 + uint32(time.Now().UnixMilli()/3%3)) }
			}
			defer driver.Close()
			var ends sync.WaitGroup
			for seed := range 24 {
				client, server := narrowPair(t), narrowPair(t)
				driver.Relay(Leg{Socket: NewSocket(client[1])}, Leg{Socket: NewSocket(server[0])}, &copier{moved: moved})
				source := rand.NewChaCha8([32]byte{byte(seed)})
				sent := make([]byte, 500_000)
				_, _ = source.Read(sent)
				ends.Go(func() {
					defer server[1].Close()
					_, _ = io.CopyBuffer(struct{ io.Writer }{server[1]}, struct{ io.Reader }{server[1]}, make([]byte, 700))
				})
				ends.Go(func() {
					defer client[0].CloseWrite() //nolint:errcheck // the reader shows any failure
					for rest, random := sent, rand.New(source); len(rest) > 0; {
						n, err := client[0].Write(rest[:min(len(rest), 1+random.IntN(1<<random.IntN(14)))])
						if rest = rest[n:]; err != nil {
							return
						}
					}
				})
				ends.Go(func() {
					defer client[0].Close()
					if echoed, err := io.ReadAll(client[0]); err != nil || !bytes.Equal(echoed, sent) {
						t.Errorf("%d of %d bytes came back, or others: %v", len(echoed), len(sent), err)
					}
				})
			}
			ends.Wait()
		})
	}
}

// A stalling copier holds up its loop at its first piece, so that the next round finds every other socket ready.
type stalling struct {
	copier
	reached chan struct{}
	release chan struct{}
}

func (s *stalling) FromClient(data []byte, out *Output) {
	close(s.reached)
	<-s.release
	s.copier.FromClient(data, out)
}

func TestReadsOfOneRoundStayApart(t *testing.T) {
	driver, err := newLoops(1, true)
	if err != nil {
		t.Fatal(err)
	}
	defer driver.Close()
	relay := func(m Machine) (client, server *net.UnixConn) {
		front, back := narrowPair(t), narrowPair(t)
		t.Cleanup(func() { _ = errors.Join(front[0].Close(), back[1].Close()) })
		driver.Relay(Leg{Socket: NewSocket(front[1])}, Leg{Socket: NewSocket(back[0])}, m)
		return front[0], back[1]
	}
	write := func(conn *net.UnixConn, data []byte) {
		err := conn.SetWriteBuffer(4 * len(data))
		if _, writeErr := conn.Write(data); err != nil || writeErr != nil {
			t.Error(err, writeErr)
		}
	}
	const links = 2*maxBatchedReads + 1
	var clients, servers [links]*net.UnixConn
	for i := range links {
		clients[i], servers[i] = relay(&copier{moved: func() {}})
	}
	stall := &stalling{copier{moved: func() {}}, make(chan struct{}), make(chan struct{})}
	last, _ := relay(stall)
	write(last, []byte{0})
	<-stall.reached

	sizes := []int{1, batchedReadSize - 1, batchedReadSize, batchedReadSize + 1, readSize + batchedReadSize}
	var sent [links][]byte
	for i := range links {
		sent[i] = make([]byte, sizes[i%len(sizes)])
		_, _ = rand.NewChaCha8([32]byte{byte(i)}).Read(sent[i])
		write(clients[i], sent[i])
	}
	close(stall.release)
	for i := range links {
		got := make([]byte, len(sent[i]))
		if _, err := io.ReadFull(servers[i], got); err != nil || !bytes.Equal(got, sent[i]) {
			t.Errorf("link %d did not get its own %d bytes: %v", i, len(got), err)
		}
	}
}

// A greeter holds bytes for the client from before it started.
type greeter struct {
	copier
	greeting string
}

func (g *greeter) Resume(_ bool, out *Output) {
	out.ToClient, g.greeting = append(out.ToClient, g.greeting...), ""
}

func TestGreetingOutlivesItsServer(t *testing.T) {
	loops, err := newLoops(1, true)
	if err != nil {
		t.Fatal(err)
	}
	for name, driver := range map[string]Driver{"portable": NewPortable(), "loops": loops} {
		t.Run(name, func(t *testing.T) {
			defer driver.Close()
			client, server := narrowPair(t), narrowPair(t)
			defer client[0].Close()
			if err := server[1].Close(); err != nil {
				t.Fatal(err)
			}
			driver.Relay(Leg{Socket: NewSocket(client[1])}, Leg{Socket: NewSocket(server[0])}, &greeter{greeting: "FATAL"})
			if got, err := io.ReadAll(client[0]); err != nil || string(got) != "FATAL" {
				t.Errorf("the client got %q: %v", got, err)
			}
		})
	}
}

func TestLoopsFollowTheLoad(t *testing.T) {
	for _, c := range []struct {
		cores        float64
		active, want int
	}{{0.5, 1, 1}, {0.9, 1, 2}, {0.9, 2, 2}, {0.4, 2, 1}, {1.9, 2, 3}, {9, 3, 4}, {0, 1, 1}} {
		if got := loopsFor(c.cores, c.active, 4); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}
