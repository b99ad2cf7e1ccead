package proxy

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/xdg-go/scram"

	"pglockorder/config"
	"pglockorder/internal/connection/relay"
	"pglockorder/internal/pool"
	"pglockorder/wire"
	"pglockorder/wire/message"
)

const (
	// boundSCRAM is SCRAM with channel binding: the proof of the password also covers the server's certificate.
	boundSCRAM = "SCRAM-SHA-256-PLUS"
	// maxPassword is the longest password message that PostgreSQL takes.
	maxPassword = 65535
)

// errClientLeft is usual: psql first connects without a password, and hangs up to ask its user for one.
var errClientLeft = errors.New("the client sent no password")

// bindingOffer returns where in its greeting the server offers channel binding, or -1 if it does not.
func (b *backend) bindingOffer() int {
	at := 0
	if b.greeting[0] == negotiateVersion {
		size := wire.Read(b.greeting[1:])
		at = 1 + int(size.Uint32())
	}
	var offer pgproto3.AuthenticationSASL
	isOffer := b.greeting[at] == wire.Authentication && offer.Decode(b.greeting[at+wire.HeaderSize:]) == nil
	if b.TLS == nil || !isOffer || !slices.Contains(offer.AuthMechanisms, boundSCRAM) {
		return -1
	}
	return at
}

// logInWithPassword asks a client for its password, over TLS, and logs in to the server with that. The server's verdict, which
// is AuthenticationOk or an error, becomes its greeting.
func logInWithPassword(ctx context.Context, client relay.Leg, server *backend) error {
	keep := context.AfterFunc(ctx, func() {
		_ = client.Socket.Close()
		server.close()
	})
	password, err := askPassword(client.TLS, server.greeting[:server.bindingOffer()])
	if err == nil {
		server.greeting, err = server.provePassword(password)
	}
	if !keep() {
		return ctx.Err()
	}
	return err
}

// askPassword sends the client what the server had said before its offer, and then the question.
func askPassword(client io.ReadWriter, before []byte) (string, error) {
	if _, err := client.Write(message.Append(slices.Clone(before), &pgproto3.AuthenticationCleartextPassword{})); err != nil {
		return "", errClientLeft
	}
	answer, err := wire.ReadMessage(client, maxPassword)
	if err != nil || answer[0] != 'p' {
		return "", errClientLeft
	}
	password, _, _ := bytes.Cut(answer[wire.HeaderSize:], []byte{0})
	return string(password), nil
}

// provePassword goes through SCRAM, and returns the server's verdict.
func (b *backend) provePassword(password string) ([]byte, error) {
	// PostgreSQL takes the role from the start-up packet, and uses a password as it is if that cannot be normalised.
	client, err := scram.SHA256.NewClient("", password, "")
	if err != nil {
		client, err = scram.SHA256.NewClientUnprepped("", password, "")
	}
	if err != nil {
		return nil, errors.New("the password cannot be used") // the library's error would quote it
	}
	binding, err := scram.NewTLSServerEndpointBinding(new(b.TLS.ConnectionState()))
	if err != nil {
		return nil, fmt.Errorf("cannot bind to the server's certificate: %w", err)
	}
	conversation := client.WithMinIterations(1).NewConversationWithChannelBinding(binding)
	first, err := conversation.Step("")
	if err != nil {
		return nil, err
	}
	request := message.Append(nil, &pgproto3.SASLInitialResponse{AuthMechanism: boundSCRAM, Data: []byte(first)})
	for _, expected := range []uint32{pgproto3.AuthTypeSASLContinue, pgproto3.AuthTypeSASLFinal} {
		if _, err := b.TLS.Write(request); err != nil {
			return nil, err
		}
		reply, err := wire.ReadMessage(b.TLS, maxGreeting)
		if err != nil || reply[0] == wire.ErrorResponse {
			return reply, err
		}
		fields := wire.Read(reply[wire.HeaderSize:])
		if reply[0] != wire.Authentication || fields.Uint32() != expected {
			return nil, errors.New("the server broke off SCRAM without proving that it knows the password")
		}
		answer, err := conversation.Step(string(fields.Rest()))
		if err != nil {
			return nil, fmt.Errorf("SCRAM: %w", err)
		}
		request = message.Append(nil, &pgproto3.SASLResponse{Data: []byte(answer)})
	}
	return wire.ReadMessage(b.TLS, maxGreeting)
}

// warnOfChannelBinding says so if clients with default settings will not be able to log in. It goes by what the server asks of
// the role in upstream.
func (s *Server) warnOfChannelBinding(e *epoch) {
	if e.TLS.Certificate == nil || e.Login == config.PasswordLogin {
		return
	}
	startup := pgproto3.StartupMessage{
		ProtocolVersion: pgproto3.ProtocolVersion30,
		Parameters:      map[string]string{"user": e.Upstream.User, "database": pool.DefaultDatabase(e.Upstream), "application_name": pool.ApplicationName},
	}
	packet, _ := startup.Encode(nil) // it is far below the largest size
	server, err := s.upstream.connect(s.closing, e, packet)
	if err != nil {
		return // the first client's error says why
	}
	defer server.close()
	if server.bindingOffer() >= 0 && !bytes.Equal(server.TLS.ConnectionState().PeerCertificates[0].Raw, e.TLS.Certificate.Certificate[0]) {
		s.log.Warn("TLS clients with default settings cannot log in, since SCRAM's channel binding cannot cross the proxy; set login: password")
	}
}
