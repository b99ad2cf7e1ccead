package wire

import (
	"bytes"
	"encoding/binary"
)

// The types of the messages that clients send.
const (
	Query        = 'Q'
	Parse        = 'P'
	Bind         = 'B'
	Describe     = 'D'
	Execute      = 'E'
	Close        = 'C'
	Sync         = 'S'
	Flush        = 'H'
	FunctionCall = 'F'
	Terminate    = 'X'
	CopyData     = 'd'
	CopyDone     = 'c'
	CopyFail     = 'f'
)

// The types of the messages that servers send.
const (
	Authentication       = 'R'
	BackendKeyData       = 'K'
	ParameterStatus      = 'S'
	ReadyForQuery        = 'Z'
	ErrorResponse        = 'E'
	NoticeResponse       = 'N'
	NotificationResponse = 'A'
	ParseComplete        = '1'
	BindComplete         = '2'
	CloseComplete        = '3'
	ParameterDescription = 't'
	RowDescription       = 'T'
	NoData               = 'n'
	DataRow              = 'D'
	CommandComplete      = 'C'
	EmptyQueryResponse   = 'I'
	PortalSuspended      = 's'
	CopyInResponse       = 'G'
)

// TxStatus is the transaction status in ReadyForQuery.
type TxStatus byte

// The statuses.
const (
	Idle          TxStatus = 'I'
	InTransaction TxStatus = 'T'
	Failed        TxStatus = 'E'
)

// Append appends a message whose body is the parts, joined.
func Append[T string | []byte](out []byte, kind byte, parts ...T) []byte {
	start := len(out)
	out = append(out, kind, 0, 0, 0, 0)
	for _, part := range parts {
		out = append(out, part...)
	}
	binary.BigEndian.PutUint32(out[start+1:], uint32(len(out)-start-1))
	return out
}

// A Cursor reads the fields of a message's body. Past the end it gives zeros and Short reports true.
type Cursor struct {
	rest  []byte
	short bool
}

// Read returns a cursor at the start of body.
func Read(body []byte) Cursor { return Cursor{rest: body} }

// Short reports whether a read went past the end.
func (c *Cursor) Short() bool { return c.short }

// Rest returns what has not been read.
func (c *Cursor) Rest() []byte { return c.rest }

// Bytes reads n bytes.
func (c *Cursor) Bytes(n int) []byte {
	if n < 0 || n > len(c.rest) {
		c.rest = nil
		c.short = true
		return nil
	}
	field := c.rest[:n:n]
	c.rest = c.rest[n:]
	return field
}

// Text reads a string that ends with a zero byte.
func (c *Cursor) Text() []byte {
	length := 0 // most names are empty
	if len(c.rest) == 0 || c.rest[0] != 0 {
		length = bytes.IndexByte(c.rest, 0)
	}
	if length < 0 {
		return c.Bytes(length)
	}
	text := c.rest[:length:length]
	c.rest = c.rest[length+1:]
	return text
}

// Uint16 reads a count or a format code.
func (c *Cursor) Uint16() int {
	if field := c.Bytes(2); !c.short {
		return int(binary.BigEndian.Uint16(field))
	}
	return 0
}

// Uint32 reads an OID, a process id or a code.
func (c *Cursor) Uint32() uint32 {
	if field := c.Bytes(4); !c.short {
		return binary.BigEndian.Uint32(field)
	}
	return 0
}

// Value reads a parameter or a column. NULL gives nil.
func (c *Cursor) Value() []byte {
	if size := int32(c.Uint32()); size != -1 {
		return c.Bytes(int(size))
	}
	return nil
}

// OIDs appends a counted list of types to out.
func (c *Cursor) OIDs(out []uint32) []uint32 {
	for n := c.Uint16(); n > 0 && !c.short; n-- {
		out = append(out, c.Uint32())
	}
	return out
}

// FormatCodes is a Bind message's list of format codes.
type FormatCodes []byte

// Formats reads a counted list of format codes.
func (c *Cursor) Formats() FormatCodes { return c.Bytes(2 * c.Uint16()) }

// Len is the number of codes. One code applies to all values.
func (f FormatCodes) Len() int { return len(f) / 2 }

// Binary reports whether value i is in binary form.
func (f FormatCodes) Binary(i int) bool {
	if f.Len() == 1 {
		i = 0
	}
	return i < f.Len() && f[2*i+1] == 1
}

// RowCount returns the count at the end of a command tag, or -1.
func RowCount(tag []byte) int64 {
	var count int64
	digits := tag[bytes.LastIndexByte(tag, ' ')+1:]
	for _, c := range digits {
		if c < '0' || c > '9' {
			return -1
		}
		count = count*10 + int64(c-'0')
	}
	return count
}
