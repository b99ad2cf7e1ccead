package admin

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"pglockorder/config"
	"pglockorder/internal/event"
	"pglockorder/internal/limit/panics"
	"pglockorder/internal/waits/explain"
)

const (
	partiesPath = "/api/parties"
	// maxParties bounds the process ids in one request, and maxSnapshots the bytes of its response.
	maxParties   = 64
	maxSnapshots = 32 << 20
	// maxReplicas bounds the addresses that are queried when a peer's host name resolves to many.
	maxReplicas   = 256
	peerTimeout   = time.Second
	complainEvery = 10 * time.Second
)

// parties serves another replica of the proxy: it returns this replica's snapshots of the requested backend process ids.
func (s *HTTPServer) parties(w http.ResponseWriter, r *http.Request) {
	asked := r.URL.Query()["pid"]
	snapshots := []*explain.Snapshot{}
	for _, text := range asked[:min(len(asked), maxParties)] {
		pid, err := strconv.ParseUint(text, 10, 32)
		if err != nil {
			http.Error(w, "pid must be a process id", http.StatusBadRequest)
			return
		}
		if d := s.proxy.Snapshot(uint32(pid)); d != nil {
			snapshots = append(snapshots, d.Export())
		}
	}
	w.Header().Set("Content-Type", jsonType)
	_ = json.NewEncoder(w).Encode(snapshots) // the replica may have stopped waiting
}

// Peers asks other replicas about the parties of a deadlock.
type Peers struct {
	transport *http.Transport
	container panics.Container
	log       *zap.Logger
	complain  rate.Sometimes
}

// NewPeers returns a client that keeps its connections for a while.
func NewPeers(container panics.Container, log *zap.Logger) *Peers {
	// net/http goes on dialling after the request is cancelled, so the dial needs a timeout of its own.
	dialer := &net.Dialer{Timeout: peerTimeout}
	return &Peers{
		transport: &http.Transport{DialContext: dialer.DialContext, IdleConnTimeout: requestTimeout, ResponseHeaderTimeout: peerTimeout},
		container: container, log: log, complain: rate.Sometimes{Interval: complainEvery},
	}
}

// Close closes the idle connections to other replicas.
func (p *Peers) Close() { p.transport.CloseIdleConnections() }

// Ask queries the other replicas for their snapshots of some backend processes. It returns when every process is found,
// every replica has answered, or ctx ends. Replicas that fail are skipped, and logged if a process stays unknown.
func (p *Peers) Ask(ctx context.Context, cfg *config.Config, pids []uint32) map[uint32]*explain.Snapshot {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	query := url.Values{}
	for _, pid := range pids {
		query.Add("pid", strconv.FormatUint(uint64(pid), 10))
	}
	var mu sync.Mutex
	var failures []string
	found := map[uint32]*explain.Snapshot{}
	note := func(address string, snapshots []*explain.Snapshot, err error) {
		mu.Lock()
		defer mu.Unlock()
		if err != nil {
			// Drop the advice that get puts after a semicolon. It is meant for users of `pglockorder report`.
			reason, _, _ := strings.Cut(err.Error(), ";")
			failures = append(failures, address+": "+reason)
			return
		}
		for _, d := range snapshots {
			if slices.Contains(pids, d.PID) {
				found[d.PID] = d
			}
		}
		if len(found) == len(pids) {
			cancel()
		}
	}
	var asking sync.WaitGroup
	ask := func(do func()) { asking.Go(func() { p.container.Contain(panics.Admin, do) }) }
	for _, peer := range cfg.Peers {
		ask(func() {
			name, port, _ := net.SplitHostPort(peer) // the config has checked it
			hosts, err := net.DefaultResolver.LookupHost(ctx, name)
			note(peer, nil, err)
			for _, host := range hosts[:min(len(hosts), maxReplicas)] {
				ask(func() {
					from := &url.URL{Scheme: "http", Host: net.JoinHostPort(host, port), Path: partiesPath, RawQuery: query.Encode()}
					snapshots, err := p.fetch(ctx, from, cfg)
					note(from.Host, snapshots, err)
				})
			}
		})
	}
	asking.Wait()
	if len(found) < len(pids) && len(failures) > 0 {
		p.complain.Do(func() { p.log.Warn("cannot ask a peer", zap.String("error", strings.Join(failures, "; "))) })
	}
	return found
}

// fetch queries one replica, and returns those of its snapshots that are valid.
func (p *Peers) fetch(ctx context.Context, from *url.URL, cfg *config.Config) (snapshots []*explain.Snapshot, err error) {
	asked := event.Now()
	body, err := get(ctx, p.transport, from, cfg.AdminToken)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	copied := explain.Span{From: asked, To: event.Now()}
	if err := json.NewDecoder(io.LimitReader(body, maxSnapshots)).Decode(&snapshots); err != nil {
		return nil, err
	}
	return slices.DeleteFunc(snapshots, func(d *explain.Snapshot) bool { return d == nil || !d.Import(cfg.Values, copied) }), nil
}
