package osuser

import (
	"encoding/binary"
	"errors"
	"math"
	"net"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// These three are inet_diag_sockid, inet_diag_req_v2 and inet_diag_msg of sock_diag(7).
// Asking for one socket takes the same time however many there are, unlike reading /proc/net/tcp.
type (
	socketID struct {
		LocalPort, RemotePort [2]byte // in network order
		Local, Remote         [16]byte
		Interface             uint32
		Cookie                uint64
	}
	question struct {
		Header           unix.NlMsghdr
		Family, Protocol uint8
		_                [2]uint8
		States           uint32
		ID               socketID
	}
	answer struct {
		Header unix.NlMsghdr
		_      [4]uint8
		ID     socketID
		_      [3]uint32
		UID    uint32
		Inode  uint32
	}
)

var errNoOwner = errors.New("no process has that socket open")

// ownerOf returns the user who has made the TCP socket with these two ends.
func ownerOf(local, remote netip.AddrPort) (uid int, err error) {
	q := question{Family: unix.AF_INET6, Protocol: unix.IPPROTO_TCP, States: math.MaxUint32}
	q.Header = unix.NlMsghdr{Len: uint32(binary.Size(q)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST}
	if local.Addr().Is4() {
		q.Family = unix.AF_INET
	}
	q.ID.Cookie = math.MaxUint64 // any
	binary.BigEndian.PutUint16(q.ID.LocalPort[:], local.Port())
	binary.BigEndian.PutUint16(q.ID.RemotePort[:], remote.Port())
	copy(q.ID.Local[:], local.Addr().AsSlice())
	copy(q.ID.Remote[:], remote.Addr().AsSlice())

	a, err := askKernel(q)
	if err != nil {
		return 0, err
	}
	// A socket that has been closed has no inode, and is reported as root's.
	// And where the socket is gone, the kernel answers with any listener on its port.
	if a.Header.Type != unix.SOCK_DIAG_BY_FAMILY || a.Inode == 0 || a.ID.RemotePort != q.ID.RemotePort {
		return 0, errNoOwner
	}
	return int(a.UID), nil
}

func askKernel(q question) (a answer, err error) {
	message, err := binary.Append(nil, binary.NativeEndian, q)
	if err != nil {
		return a, err
	}
	socket, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return a, err
	}
	defer unix.Close(socket)
	if err := unix.Sendto(socket, message, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return a, err
	}
	// The kernel has answered by the time that the question is sent.
	reply := make([]byte, binary.Size(a))
	if _, _, err := unix.Recvfrom(socket, reply, unix.MSG_DONTWAIT); err != nil {
		return a, err
	}
	_, err = binary.Decode(reply, binary.NativeEndian, &a)
	return a, err
}

// peerOf returns the user who has connected to a Unix socket.
func peerOf(conn net.Conn) (uid int, err error) {
	socket, isSocket := conn.(syscall.Conn)
	if !isSocket {
		return 0, errNoOwner
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return 0, err
	}
	var peer *unix.Ucred
	if controlErr := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) }); controlErr != nil || err != nil {
		return 0, errors.Join(controlErr, err)
	}
	return int(peer.Uid), nil
}
