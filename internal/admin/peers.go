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
	"sync"
	"time"

	"pglockorder/config"
	"pglockorder/internal/deadlock"
)

const (
	partiesPath = "/api/parties"
	// maxParties bounds the processes of one question, and maxDossiers the bytes of its answer.
	maxParties  = 64
	maxDossiers = 32 << 20
)

// parties answers a replica with the dossiers that this one has of some processes.
func (s *Server) parties(w http.ResponseWriter, r *http.Request) {
	asked := r.URL.Query()["pid"]
	dossiers := []*deadlock.Dossier{}
	for _, text := range asked[:min(len(asked), maxParties)] {
		pid, err := strconv.ParseUint(text, 10, 32)
		if err != nil {
			http.Error(w, "pid must be a process id", http.StatusBadRequest)
			return
		}
		if d := s.proxy.Dossier(uint32(pid)); d != nil {
			dossiers = append(dossiers, d.Export())
		}
	}
	w.Header().Set("Content-Type", jsonType)
	_ = json.NewEncoder(w).Encode(dossiers) // the replica may have stopped waiting
}

// Peers asks other replicas about the parties of a deadlock.
type Peers struct{ transport *http.Transport }

// NewPeers returns a client that keeps its connections for a while.
func NewPeers() *Peers {
	return &Peers{&http.Transport{IdleConnTimeout: requestTimeout, ResponseHeaderTimeout: time.Second}}
}

// Close drops those connections.
func (p *Peers) Close() { p.transport.CloseIdleConnections() }

// Ask returns when every process is found, every replica has answered, or ctx ends. Replicas that fail are passed over.
func (p *Peers) Ask(ctx context.Context, cfg *config.Config, pids []uint32) map[uint32]*deadlock.Dossier {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	query := url.Values{}
	for _, pid := range pids {
		query.Add("pid", strconv.FormatUint(uint64(pid), 10))
	}
	var mu sync.Mutex
	found := map[uint32]*deadlock.Dossier{}
	ask := func(address string) {
		dossiers := p.fetch(ctx, &url.URL{Scheme: "http", Host: address, Path: partiesPath, RawQuery: query.Encode()}, cfg.AdminToken)
		mu.Lock()
		defer mu.Unlock()
		for _, d := range dossiers {
			if d != nil && slices.Contains(pids, d.PID) && d.Import(cfg.Values) {
				found[d.PID] = d
			}
		}
		if len(found) == len(pids) {
			cancel()
		}
	}
	var asking sync.WaitGroup
	for _, peer := range cfg.Peers {
		asking.Go(func() {
			name, port, _ := net.SplitHostPort(peer) // the config has checked it
			hosts, _ := net.DefaultResolver.LookupHost(ctx, name)
			for _, host := range hosts {
				asking.Go(func() { ask(net.JoinHostPort(host, port)) })
			}
		})
	}
	asking.Wait()
	return found
}

func (p *Peers) fetch(ctx context.Context, from *url.URL, token string) (dossiers []*deadlock.Dossier) {
	body, err := get(ctx, p.transport, from, token)
	if err != nil {
		return nil
	}
	defer body.Close()
	if json.NewDecoder(io.LimitReader(body, maxDossiers)).Decode(&dossiers) != nil {
		return nil
	}
	return dossiers
}
