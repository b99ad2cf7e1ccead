package proxy

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"syscall"

	"pglockorder/config"
)

// listenForClients opens the address that clients connect to. In a folder, that is the Unix socket that libpq looks for with the
// server's own port, so that a client changes only its host.
func listenForClients(cfg *config.Config) (net.Listener, error) {
	if !cfg.ListensInFolder() {
		return net.Listen("tcp", cfg.Listen)
	}
	path := filepath.Join(cfg.Listen, fmt.Sprint(".s.PGSQL.", cfg.Upstream.Port))
	if isAbandoned(path) {
		_ = os.Remove(path) // if it stays, Listen says why
	}
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	// As with PostgreSQL's own socket, the folder's permissions say who may connect.
	if err := os.Chmod(path, 0o777); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// isAbandoned reports whether a path is a socket that nobody listens on, as a killed proxy leaves.
func isAbandoned(path string) bool {
	info, err := os.Lstat(path)
	if err != nil || info.Mode().Type() != os.ModeSocket {
		return false
	}
	conn, err := net.Dial("unix", path)
	if err == nil {
		_ = conn.Close() // it was only a question
	}
	return errors.Is(err, syscall.ECONNREFUSED)
}
