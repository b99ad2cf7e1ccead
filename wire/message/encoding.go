package message

import (
	"slices"
	"strings"
	"unicode/utf8"
)

// An Encoding holds a connection's character encodings, as the server has reported them.
type Encoding struct {
	Client      string // client_encoding
	ServerASCII bool   // server_encoding is SQL_ASCII
}

// IsUTF8 reports whether the client's text is UTF-8.
func (e Encoding) IsUTF8() bool { return e.Client == "UTF8" || e.Client == "" }

// CountsBytes reports whether positions in the client's SQL are best counted in bytes, not characters.
func (e Encoding) CountsBytes() bool { return !e.IsUTF8() || e.ServerASCII }

// In these encodings, a byte in the middle of a character can look like a quote or a backslash.
var unsafeEncodings = []string{"SJIS", "SHIFT_JIS_2004", "BIG5", "GBK", "GB18030", "UHC", "JOHAB"}

// CanRead reports whether SQL can be split into tokens without decoding it.
func (e Encoding) CanRead(sql []byte) bool {
	return e.IsUTF8() || !slices.Contains(unsafeEncodings, e.Client) || !slices.ContainsFunc(sql, isNotASCII)
}

// Encodable makes the proxy's own UTF-8 text valid in the client's encoding, and fit for a field of a message.
func (e Encoding) Encodable(text string) string {
	return strings.Map(func(r rune) rune {
		if r == 0 || r >= 0x80 && !e.IsUTF8() {
			return '?'
		}
		return r
	}, strings.ToValidUTF8(text, "?"))
}

func isNotASCII(c byte) bool { return c >= utf8.RuneSelf }
