// Package osuser finds out which OS user is at the other end of a connection.
//
// PostgreSQL sees the proxy's address and OS user, not the client's. So a login that the server allows on those grounds
// alone (trust, peer or ident) may be passed on only to a local client that could have logged in that way itself.
package osuser

import (
	"net"
	"net/netip"
	"os"
)

// A Caller says who is at the other end of a connection.
type Caller uint8

// The kinds of Caller.
const (
	OtherHost Caller = iota
	// OtherUser is on this host. It also stands for a client that has already closed its socket.
	OtherUser
	// UnknownUser is on this host, whose system does not tell who owns a socket.
	UnknownUser
	// OwnUser is on this host, and runs as the proxy's OS user or as root.
	OwnUser
)

const root = 0

// An Identifier identifies the callers of one listener.
type Identifier struct{ systemTells bool }

// NewIdentifier tests whether the OS reports who owns a socket, by looking up the listener's own. It is tested only once, so
// that a client cannot get itself classed as UnknownUser by making a later lookup fail.
func NewIdentifier(listener net.Listener) Identifier {
	if listener.Addr().Network() == "unix" {
		return Identifier{}
	}
	own := addressOf(listener.Addr())
	nobody := netip.IPv6Unspecified()
	if own.Addr().Is4() {
		nobody = netip.IPv4Unspecified()
	}
	_, err := ownerOf(own, netip.AddrPortFrom(nobody, 0))
	return Identifier{systemTells: err == nil}
}

// Identify says who has opened a connection that the listener has accepted.
func (i Identifier) Identify(conn net.Conn) Caller {
	if conn.LocalAddr().Network() == "unix" {
		// Unlike on loopback, a user who is not known is never trusted: the socket may be mounted from another network.
		return callerOf(peerOf(conn))
	}
	client := addressOf(conn.RemoteAddr())
	proxy := addressOf(conn.LocalAddr())
	if !client.Addr().IsLoopback() && client.Addr() != proxy.Addr() {
		return OtherHost
	}
	if !i.systemTells {
		return UnknownUser
	}
	return callerOf(ownerOf(client, proxy))
}

func callerOf(uid int, err error) Caller {
	if err == nil && (uid == root || uid == os.Geteuid()) {
		return OwnUser
	}
	return OtherUser
}

func addressOf(tcp net.Addr) netip.AddrPort {
	address := tcp.(*net.TCPAddr).AddrPort()
	return netip.AddrPortFrom(address.Addr().Unmap(), address.Port())
}
