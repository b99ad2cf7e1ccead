// Package message composes what the proxy itself has to say in PostgreSQL's protocol.
package message

import (
	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/wire"
)

// A Code is a SQLSTATE.
type Code string

// The codes that the proxy sends or looks for.
const (
	Success            Code = "00000"
	Warning            Code = "01000"
	ProtocolViolation  Code = "08P01"
	InvalidText        Code = "22P02"
	NotAuthorized      Code = "28000"
	NoSuchPortal       Code = "34000"
	Deadlock           Code = "40P01"
	SyntaxError        Code = "42601"
	TooManyConnections Code = "53300"
	LockNotAvailable   Code = "55P03"
	QueryCancelled     Code = "57014"
	AdminShutdown      Code = "57P01"
	CannotConnectNow   Code = "57P03"
	InternalError      Code = "XX000"
	Rejected           Code = "LK001"
)

// ownRoutine is the Routine of the errors and notices that the proxy words.
const ownRoutine = "pglockorder"

// CodeOf returns the SQLSTATE of an error.
func CodeOf(failure *wire.ErrorFields) Code { return Code(failure.Get(wire.Code)) }

// IsLockTimeout reports whether an error comes from lock_timeout. NOWAIT gives the same SQLSTATE, but from another routine.
func IsLockTimeout(failure *wire.ErrorFields) bool {
	return CodeOf(failure) == LockNotAvailable && failure.Get(wire.Routine) == "ProcessInterrupts"
}

func compose(severity string, code Code, text string) *pgproto3.ErrorResponse {
	return &pgproto3.ErrorResponse{
		Severity:            severity,
		SeverityUnlocalized: severity,
		Code:                string(code),
		Message:             text,
		Routine:             ownRoutine,
	}
}

// Fatal returns an error after which the connection is closed.
func Fatal(code Code, text string) *pgproto3.ErrorResponse { return compose("FATAL", code, text) }

// Error returns an error of one statement.
func Error(code Code, text string) *pgproto3.ErrorResponse { return compose("ERROR", code, text) }

// Notice returns a notice.
func Notice(code Code, text string) *pgproto3.NoticeResponse {
	return (*pgproto3.NoticeResponse)(compose("NOTICE", code, text))
}

// AsWarning returns a WARNING notice with the same text and fields as an error.
func AsWarning(e *pgproto3.ErrorResponse) *pgproto3.NoticeResponse {
	warning := pgproto3.NoticeResponse(*e)
	warning.Severity = "WARNING"
	warning.SeverityUnlocalized = "WARNING"
	warning.Code = string(Warning)
	return &warning
}

// Cancellation is the error of a statement that the client has cancelled.
func Cancellation() *wire.ErrorFields {
	return AsFields(Error(QueryCancelled, "canceling statement due to user request"))
}

// AsFields converts an error to the type used for the server's errors, so that it can replace one of them.
func AsFields(e *pgproto3.ErrorResponse) *wire.ErrorFields {
	return wire.ParseErrorFields(Append(nil, e)[wire.HeaderSize:])
}

// Append appends a message.
func Append(out []byte, m pgproto3.Message) []byte {
	encoded, err := m.Encode(out)
	if err != nil {
		panic(err) // only a message of a gigabyte fails, and the proxy holds none that large
	}
	return encoded
}
