package relay

import (
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	balanceEvery = 250 * time.Millisecond
	// Loops are added when the process uses more than busyShare of a CPU core per active loop. One is dropped when the
	// remaining loops would each use less than calmShare.
	busyShare = 0.8
	calmShare = 0.5
)

// loops is the driver with event loops. It uses as few as the load allows, because a loop that finds
// several sockets ready at once saves the wake-ups that cost the most.
type loops struct {
	all      []*loop
	fallback Driver // for connections that arrive when file descriptors have run out
	active   atomic.Uint32
	stop     chan struct{}
	run      sync.WaitGroup

	mu     sync.Mutex
	links  map[*link]bool
	nextID uint32
	closed bool
	live   sync.WaitGroup
}

// New returns the best driver for this system. It starts at most GOMAXPROCS-1 loops, because without an idle P the Go
// runtime takes a loop's P away at each epoll_wait. With batching, it sends through io_uring where that is allowed.
func New(batching bool) (Driver, error) { return newLoops(max(1, runtime.GOMAXPROCS(0)-1), batching) }

func newLoops(count int, batching bool) (*loops, error) {
	d := &loops{fallback: NewPortable(), stop: make(chan struct{}), links: map[*link]bool{}}
	d.active.Store(1)
	for range count {
		l, err := newLoop(d, batching)
		if err != nil {
			d.Close()
			return nil, err
		}
		d.all = append(d.all, l)
		d.run.Go(l.run)
	}
	if count > 1 {
		d.run.Go(d.balance)
	}
	return d, nil
}

func processTime() time.Duration {
	var usage unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_SELF, &usage) // it fails only for a bad argument
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func (d *loops) balance() {
	tick := time.NewTicker(balanceEvery)
	defer tick.Stop()
	for used, at := processTime(), time.Now(); ; {
		select {
		case <-d.stop:
			return
		case <-tick.C:
		}
		nowUsed := processTime()
		now := time.Now()
		cores := float64(nowUsed-used) / float64(now.Sub(at))
		d.active.Store(uint32(loopsFor(cores, int(d.active.Load()), len(d.all))))
		used = nowUsed
		at = now
	}
}

func loopsFor(cores float64, active, most int) int {
	if cores > busyShare*float64(active) {
		return min(most, int(math.Ceil(cores/busyShare)))
	}
	if cores < calmShare*float64(active-1) {
		return active - 1
	}
	return active
}

func (d *loops) home(k *link) *loop { return d.all[k.id%d.active.Load()] }

func (d *loops) Relay(client, server Leg, m Machine) {
	k := newLink(client, server, m)
	if k == nil {
		d.fallback.Relay(client, server, m)
		return
	}
	d.mu.Lock()
	d.nextID++
	k.id = d.nextID
	k.owner.Store(d.home(k))
	m.Start(k.wake)
	if d.closed {
		d.mu.Unlock()
		k.release()
		return
	}
	d.links[k] = true
	d.live.Add(1)
	d.mu.Unlock()
	k.owner.Load().post(k, adopt)
}

func (d *loops) forget(k *link) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.links, k)
	d.live.Done()
}

func (d *loops) Close() {
	d.mu.Lock()
	d.closed = true
	for k := range d.links {
		k.dropped.Store(true)
		k.wake()
	}
	d.mu.Unlock()
	d.fallback.Close()
	d.live.Wait()
	close(d.stop)
	for _, l := range d.all {
		l.post(nil, quit)
	}
	d.run.Wait()
}
