// Package throwaway runs a PostgreSQL server in a temporary folder, for the demo and the tests.
package throwaway

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

const startTimeout = time.Minute

// Options changes a server from the default, which asks every client for its password.
type Options struct {
	Settings []string          // lines of postgresql.conf
	Access   []string          // lines of pg_hba.conf, which come first
	Files    map[string][]byte // to put in the data folder
}

// A Server listens on loopback, and on a Unix socket in Dir. Its superuser is postgres.
type Server struct {
	Bin, Dir, Password string
	Port               int

	owner   *syscall.Credential // nil unless this process is root, which PostgreSQL refuses to be
	process *exec.Cmd
	exited  chan struct{}
}

// Start makes a new cluster and waits until it is ready. The caller must call Remove.
func Start(ctx context.Context, options Options) (*Server, error) {
	return start(ctx, rand.Text(), func(s *Server) error { return s.create(options) })
}

// StartStandby makes a copy of the server that streams from it. The caller must call Remove.
func (s *Server) StartStandby(ctx context.Context) (*Server, error) {
	return start(ctx, s.Password, func(standby *Server) error { return standby.copyFrom(s) })
}

func start(ctx context.Context, password string, create func(*Server) error) (s *Server, err error) {
	s = &Server{Password: password}
	s.Bin, err = Programs()
	if err != nil {
		return nil, err
	}
	s.owner, err = unprivileged()
	if err != nil {
		return nil, err
	}
	// TMPDIR may be closed to the owner, or too long for a socket's path.
	s.Dir, err = os.MkdirTemp("/tmp", "pglockorder-")
	if err != nil {
		return nil, err
	}
	err = create(s)
	if err == nil {
		err = s.Resume(ctx)
	}
	if err != nil {
		s.Remove()
		return nil, err
	}
	return s, nil
}

func unprivileged() (*syscall.Credential, error) {
	if os.Geteuid() != 0 {
		return nil, nil
	}
	nobody, err := user.Lookup("nobody")
	if err != nil {
		return nil, fmt.Errorf("PostgreSQL does not run as root, and there is no other user for it: %w", err)
	}
	uid, uidErr := strconv.Atoi(nobody.Uid)
	gid, gidErr := strconv.Atoi(nobody.Gid)
	return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}, errors.Join(uidErr, gidErr)
}

// FreePort finds a port on loopback that nothing listens on.
func FreePort() (int, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return 0, err
	}
	return listener.Addr().(*net.TCPAddr).Port, listener.Close()
}

func (s *Server) own(path string) error {
	if s.owner == nil {
		return nil
	}
	return os.Chown(path, int(s.owner.Uid), int(s.owner.Gid))
}

func (s *Server) write(name string, content []byte) error {
	path := filepath.Join(s.Dir, name)
	return errors.Join(os.WriteFile(path, content, 0o600), s.own(path))
}

func (s *Server) command(program string, args ...string) *exec.Cmd {
	command := exec.Command(filepath.Join(s.Bin, program), args...)
	command.Dir = s.Dir
	command.Env = []string{"PATH=" + os.Getenv("PATH"), "LC_ALL=C"}
	// In a group of its own, it does not see the Ctrl-C that is meant for this process.
	command.SysProcAttr = &syscall.SysProcAttr{Credential: s.owner, Setpgid: true}
	dieWithParent(command.SysProcAttr)
	return command
}

func (s *Server) create(options Options) (err error) {
	if err := errors.Join(s.own(s.Dir), s.write("password", []byte(s.Password))); err != nil {
		return err
	}
	initdb := s.command("initdb", "-D", "data", "-U", "postgres", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "--locale=C", "--no-sync")
	if output, err := initdb.CombinedOutput(); err != nil {
		return fmt.Errorf("initdb: %w\n%s", err, output)
	}
	s.Port, err = FreePort()
	if err != nil {
		return err
	}
	settings := append([]string{
		fmt.Sprintf("port = %d", s.Port), "listen_addresses = '127.0.0.1'", "unix_socket_directories = '" + s.Dir + "'", "fsync = off",
	}, options.Settings...)
	access := append(options.Access, "local all all scram-sha-256", "host all,replication all 127.0.0.0/8 scram-sha-256")
	for name, content := range options.Files {
		err = errors.Join(err, s.write("data/"+name, content))
	}
	return errors.Join(err,
		s.write("data/postgresql.auto.conf", []byte(strings.Join(settings, "\n")+"\n")),
		s.write("data/pg_hba.conf", []byte(strings.Join(access, "\n")+"\n")))
}

func (s *Server) copyFrom(primary *Server) (err error) {
	if err := s.own(s.Dir); err != nil {
		return err
	}
	backup := s.command("pg_basebackup", "-D", "data", "-d", primary.DSN(primary.Addr(), "postgres"), "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
	if output, err := backup.CombinedOutput(); err != nil {
		return fmt.Errorf("pg_basebackup: %w\n%s", err, output)
	}
	settings, err := os.ReadFile(filepath.Join(s.Dir, "data/postgresql.auto.conf"))
	if err != nil {
		return err
	}
	s.Port, err = FreePort()
	if err != nil {
		return err
	}
	return s.write("data/postgresql.auto.conf", fmt.Appendf(settings, "port = %d\nunix_socket_directories = '%s'\n", s.Port, s.Dir))
}

// DSN leads the superuser to a database at an address: the server's own, or a proxy's.
func (s *Server) DSN(address, database string) string {
	return fmt.Sprintf("postgres://postgres:%s@%s/%s?sslmode=disable", s.Password, address, database)
}

// Addr is the server's TCP address.
func (s *Server) Addr() string { return "127.0.0.1:" + strconv.Itoa(s.Port) }

// Log returns what the server has logged since it last started.
func (s *Server) Log() []byte {
	text, _ := os.ReadFile(filepath.Join(s.Dir, "log")) // there may be none
	return bytes.TrimSpace(text)
}

// Resume starts a server that is stopped.
func (s *Server) Resume(ctx context.Context) error {
	log, err := os.Create(filepath.Join(s.Dir, "log"))
	if err != nil {
		return err
	}
	defer log.Close()
	process := s.command("postgres", "-D", "data")
	exited := make(chan struct{})
	process.Stdout = log
	process.Stderr = log
	if err := process.Start(); err != nil {
		return err
	}
	s.process = process
	s.exited = exited
	go func() {
		_ = process.Wait() // the log says why it ended
		close(exited)
	}()
	_, err = backoff.Retry(ctx, func() (struct{}, error) {
		select {
		case <-exited:
			return struct{}{}, backoff.Permanent(errors.New("it exited"))
		default:
		}
		conn, err := pgconn.Connect(ctx, fmt.Sprintf("host=%s port=%d user=postgres dbname=postgres password=%s", s.Dir, s.Port, s.Password))
		if err == nil {
			err = conn.Close(ctx)
		}
		return struct{}{}, err
	}, backoff.WithBackOff(backoff.NewConstantBackOff(20*time.Millisecond)), backoff.WithMaxElapsedTime(startTimeout))
	if err != nil {
		return fmt.Errorf("starting PostgreSQL: %w\n%s", err, s.Log())
	}
	return nil
}

// Stop ends the server as a crash would, and keeps its data.
func (s *Server) Stop() {
	if s.process != nil {
		_ = s.process.Process.Signal(syscall.SIGQUIT) // it may have exited
		<-s.exited
		s.process = nil
	}
}

// Remove ends the server and deletes its folder.
func (s *Server) Remove() {
	s.Stop()
	_ = os.RemoveAll(s.Dir) // it is only a temporary folder
}
