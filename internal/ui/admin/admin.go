// Package admin serves metrics, health checks, a JSON API and the admin page over HTTP. It also has the client that queries
// other replicas of the proxy.
package admin

import (
	"bytes"
	"compress/gzip"
	"context"
	"crypto/subtle"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.uber.org/zap"

	"pglockorder/config"
	"pglockorder/internal/audit/record"
	"pglockorder/internal/connection/osuser"
	"pglockorder/internal/event"
	"pglockorder/internal/limit/panics"
	"pglockorder/internal/telemetry/history"
	"pglockorder/internal/ui/page"
	"pglockorder/internal/waits/explain"
)

const (
	requestTimeout = time.Minute
	// askServerFor bounds the wait for pg_stat_activity, so that the page also loads while the server is down.
	askServerFor = 2 * time.Second
	// maxAnswers bounds the answers that are built and sent at once, since each may copy the whole audit.
	maxAnswers = 2
)

const otherUser = "without admin_token_file, only the proxy's own OS user and root are served; set admin_token_file, and give its token"

// A Proxy is the running proxy, from which the pages get their data.
type Proxy interface {
	Config() *config.Config
	Addr() string
	Ready() bool
	Past() history.Past
	Snapshot(pid uint32) *explain.Snapshot
	Deadlocks() []*event.Deadlock
	Transactions(ctx context.Context) ([]*event.OpenTransaction, error)
	Roots(ctx context.Context) ([]event.RootBlocker, error)
}

// An HTTPServer is the running admin server.
type HTTPServer struct {
	proxy    Proxy
	auditor  *record.Auditor
	listener net.Listener
	callers  osuser.Identifier
	http     *http.Server
	serving  sync.WaitGroup
	turns    chan struct{}
}

// Start begins to serve. The caller must call Close.
func Start(addr string, proxy Proxy, metrics *prometheus.Registry, auditor *record.Auditor, container panics.Container, log *zap.Logger) (*HTTPServer, error) {
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, err
	}
	s := &HTTPServer{proxy: proxy, auditor: auditor, listener: listener, callers: osuser.NewIdentifier(listener), turns: make(chan struct{}, maxAnswers)}
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}))
	routes.HandleFunc("GET /healthz", probe(func() bool { return true }))
	routes.HandleFunc("GET /readyz", probe(proxy.Ready))
	routes.Handle("GET "+partiesPath, s.guard(s.parties))
	routes.Handle("GET /{$}", s.answer(htmlType, s.page))
	routes.Handle("GET /live", s.answer(htmlType, func(ctx context.Context, w io.Writer) error { return s.live(ctx).Write(w) }))
	routes.Handle("GET /api/findings", s.answer(jsonType, s.findings))
	routes.Handle("GET /api/deadlocks", s.answer(jsonType, s.deadlocks))
	routes.Handle("GET /api/transactions", s.answer(jsonType, s.transactions))
	routes.Handle("GET /api/waits", s.answer(jsonType, s.waits))
	routes.Handle("GET "+StatePath, s.answer(jsonType, s.state))
	s.http = &http.Server{
		Handler: contained(routes, container), ErrorLog: zap.NewStdLog(log), MaxHeaderBytes: 64 << 10,
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, connKey{}, conn)
		},
		ReadTimeout: 10 * time.Second, WriteTimeout: requestTimeout, IdleTimeout: 2 * requestTimeout,
	}
	s.serving.Go(func() { _ = s.http.Serve(listener) }) // it ends with Close
	return s, nil
}

// Addr is the bound address.
func (s *HTTPServer) Addr() string { return s.listener.Addr().String() }

// Close ends the server and its connections.
func (s *HTTPServer) Close() {
	_ = s.http.Close() // nothing is left to do about a failure
	s.serving.Wait()
}

func contained(next http.Handler, container panics.Container) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if !container.Contain(panics.Admin, func() { next.ServeHTTP(w, r) }) {
			http.Error(w, "internal error in pglockorder; see its log", http.StatusInternalServerError)
		}
	}
}

func probe(ok func() bool) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if !ok() {
			http.Error(w, "shutting down", http.StatusServiceUnavailable)
			return
		}
		_, _ = io.WriteString(w, "ok\n") // the caller may have left
	}
}

// connKey finds a request's connection in its context.
type connKey struct{}

// isFromOwnUser reports whether the request comes from the proxy's own OS user or root. On a system that cannot identify the
// user of a socket, it is true for any local user.
func (s *HTTPServer) isFromOwnUser(r *http.Request) bool {
	caller := s.callers.Identify(r.Context().Value(connKey{}).(net.Conn))
	return caller == osuser.OwnUser || caller == osuser.UnknownUser
}

// guard admits requests that bear the token, as a bearer token or as a browser's password.
// Without a token, it admits the proxy's own OS user and root.
func (s *HTTPServer) guard(next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		token := s.proxy.Config().AdminToken
		_, given, basic := r.BasicAuth()
		if scheme, rest, _ := strings.Cut(r.Header.Get("Authorization"), " "); !basic && strings.EqualFold(scheme, "Bearer") {
			given = rest
		}
		switch {
		case token == "" && !config.OnLoopback(r.Host):
			// This prevents DNS rebinding, in which a web page points a host name of its own at 127.0.0.1 to read from it.
			http.Error(w, "without admin_token_file, use the address 127.0.0.1 or localhost", http.StatusForbidden)
		case token == "" && !s.isFromOwnUser(r):
			http.Error(w, otherUser, http.StatusForbidden)
		case token != "" && subtle.ConstantTimeCompare([]byte(given), []byte(token)) != 1:
			w.Header().Set("WWW-Authenticate", `Basic realm="pglockorder"`)
			problem := "give the token in admin_token_file, as a bearer token or as the password"
			if given != "" {
				problem = "that token is wrong; " + problem
			}
			http.Error(w, problem, http.StatusUnauthorized)
		default:
			w.Header().Set("Cache-Control", "no-store")
			w.Header().Set("X-Content-Type-Options", "nosniff")
			w.Header().Set("Content-Security-Policy", page.Policy+"; frame-ancestors 'none'")
			next(w, r)
		}
	}
}

const (
	jsonType = "application/json"
	htmlType = "text/html; charset=utf-8"
)

// answer makes a handler that checks access, and builds the whole response before sending it, so that a slow reader holds no
// lock.
func (s *HTTPServer) answer(contentType string, write func(context.Context, io.Writer) error) http.HandlerFunc {
	return s.guard(func(w http.ResponseWriter, r *http.Request) {
		select {
		case s.turns <- struct{}{}:
			defer func() { <-s.turns }()
		case <-r.Context().Done():
			return
		}
		ctx, cancel := context.WithTimeout(r.Context(), askServerFor)
		defer cancel()
		var body bytes.Buffer
		var err error
		// Compress while building the response, since a large state then takes much less memory.
		packs := strings.Contains(r.Header.Get("Accept-Encoding"), "gzip")
		if packs {
			packer, _ := gzip.NewWriterLevel(&body, gzip.BestSpeed) // the level is valid
			err = errors.Join(write(ctx, packer), packer.Close())
		} else {
			err = write(ctx, &body)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		if packs {
			w.Header().Set("Content-Encoding", "gzip")
		}
		w.Header().Set("Content-Type", contentType)
		_, _ = body.WriteTo(w) // the caller may have left
	})
}
