package check

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/pool"
)

// otherChecks detects whether another `pglockorder check` on this machine has used the same database at the same time, as
// parallel CI shards can. In the server's counters, its traffic looks like traffic that bypassed this check's proxy.
//
// Each check holds a shared lock on a file that is named after the database, and adds a byte to it when it starts.
type otherChecks struct {
	file       *os.File
	size       int64 // the file's size after this check added its byte
	wereBefore bool  // another check was running when this one started
}

func joinOtherChecks(upstream *pgconn.Config) (*otherChecks, error) {
	id := store.Hash(upstream.Host, fmt.Sprint(upstream.Port), pool.DefaultDatabase(upstream))
	path := filepath.Join(os.TempDir(), fmt.Sprintf("pglockorder-check-%d-%s", os.Geteuid(), id))
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_APPEND|syscall.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	o := &otherChecks{file: file}
	o.wereBefore = !o.isAlone()
	err = syscall.Flock(int(file.Fd()), syscall.LOCK_SH)
	if err == nil {
		_, err = file.WriteString(".")
	}
	if err == nil {
		o.size, err = file.Seek(0, io.SeekCurrent)
	}
	return o, err
}

func (o *otherChecks) isAlone() bool {
	return syscall.Flock(int(o.file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) == nil
}

// leave releases the file, and reports whether another check overlapped with this one. The last check to leave removes the
// file.
func (o *otherChecks) leave() (met bool) {
	defer o.file.Close()
	size, _ := o.file.Seek(0, io.SeekEnd) // a failure counts as a change
	if o.isAlone() {
		_ = os.Remove(o.file.Name()) // it is only a temporary file
	}
	return o.wereBefore || size != o.size
}
