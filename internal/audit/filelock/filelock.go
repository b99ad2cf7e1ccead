// Package filelock keeps several pglockorder processes from erasing each other's writes to one file.
//
// State files and baselines are replaced by renaming, so a lock on the file itself would stay with the old, unlinked copy.
// The system releases every lock here when its process ends, however that happens.
package filelock

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"syscall"
)

// ErrInUse means that another process has a conflicting claim.
var ErrInUse = errors.New("another pglockorder is using it")

// A Sharing says whether other processes may claim the file at the same time.
type Sharing int

// The modes.
const (
	Shared    Sharing = syscall.LOCK_SH
	Exclusive Sharing = syscall.LOCK_EX
)

// maxLinks is how many symbolic links Linux follows in a path.
const maxLinks = 40

// Target follows symbolic links to the file that a path names, which need not exist yet. Locking or replacing
// the link itself would leave that file unguarded and out of date.
func Target(path string) string {
	for range maxLinks {
		next, err := os.Readlink(path)
		if err != nil {
			break
		}
		if !filepath.IsAbs(next) {
			folder, _ := filepath.EvalSymlinks(filepath.Dir(path)) // it exists, since it holds the link
			next = filepath.Join(folder, next)
		}
		path = next
	}
	return path
}

// Claim reserves a file until the result is closed, by a lock on a hidden file beside it. It does not wait.
func Claim(path string, mode Sharing) (io.Closer, error) {
	folder, name := filepath.Split(path)
	file, err := os.OpenFile(filepath.Join(folder, "."+name+".lock"), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	err = syscall.Flock(int(file.Fd()), int(mode)|syscall.LOCK_NB)
	if errors.Is(err, syscall.EWOULDBLOCK) {
		err = ErrInUse
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// Update calls update, which should briefly read, change and rewrite the file. It locks the file's folder meanwhile, so it
// first waits for any other Update in that folder.
func Update(path string, update func() error) error {
	folder, err := os.Open(filepath.Dir(Target(path)))
	if err != nil {
		return err
	}
	defer folder.Close()
	if err := syscall.Flock(int(folder.Fd()), syscall.LOCK_EX); err != nil {
		return err
	}
	return update()
}
