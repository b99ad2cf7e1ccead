package proxy

import (
	"errors"
	"os"
	"syscall"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/wire/message"
)

// spareFileCount is how many clients at once can be told that files have run out.
const spareFileCount = 8

// spareFiles are file descriptors held in reserve. When the process runs out, one is closed so that a client can be accepted
// and sent an error. Otherwise the client would hang in the listen queue.
type spareFiles []*os.File

// refill opens spare files up to spareFileCount. It reports false if the process has run out of file descriptors.
func (spare *spareFiles) refill() bool {
	for len(*spare) < spareFileCount {
		file, err := os.Open(os.DevNull)
		if err != nil {
			return !isOutOfFiles(err)
		}
		*spare = append(*spare, file)
	}
	return true
}

// free closes one, and reports whether there was any.
func (spare *spareFiles) free() bool {
	last := len(*spare) - 1
	if last < 0 {
		return false
	}
	_ = (*spare)[last].Close() // nothing was written to it
	*spare = (*spare)[:last]
	return true
}

func (spare *spareFiles) freeAll() {
	for spare.free() {
	}
}

func isOutOfFiles(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

func outOfFiles() *pgproto3.ErrorResponse {
	refusal := message.Fatal(message.TooManyConnections, "too many clients for pglockorder: it has run out of file descriptors")
	refusal.Hint = "Raise its limit on open files to twice limits.connections, and a hundred more."
	return refusal
}
