//go:build !linux

package osuser

import (
	"errors"
	"net"
	"net/netip"
)

func ownerOf(_, _ netip.AddrPort) (uid int, err error) { return 0, errors.ErrUnsupported }

func peerOf(net.Conn) (uid int, err error) { return 0, errors.ErrUnsupported }
