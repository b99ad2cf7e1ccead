package wire

import (
	"bytes"
	"testing"
)

// FuzzReader checks that what is passed on is what was fed, however that is cut up and whichever messages are held whole.
func FuzzReader(f *testing.F) {
	f.Add([]byte("D\x00\x00\x00\x06abD\x00\x00\x00\x04C\x00\x00\x00\x05xZ\x00\x00\x00\x01rest"), uint8(3))
	f.Add([]byte("d\x7f\xff\xff\xffendless"), uint8(0))
	f.Fuzz(func(t *testing.T, stream []byte, piece uint8) {
		var r Reader
		var out []byte
		for rest := stream; len(rest) > 0; {
			lent := bytes.Clone(rest[:min(len(rest), 1+int(piece))])
			rest = rest[len(lent):]
			r.Feed(lent)
			for kind, size, ok := r.Next(&out); ok; kind, size, ok = r.Next(&out) {
				if kind == DataRow {
					r.PassAll(&out, kind)
				} else if size > 64 {
					r.Pass(&out, size)
				} else if body, whole := r.Body(size); whole {
					out = Append(out, kind, body)
					r.Skip(size)
				} else {
					break
				}
			}
			r.Keep()
			clear(lent)
		}
		if !bytes.HasPrefix(stream, out) || len(out)+r.Buffered() != len(stream) || r.Buffered() > 64 {
			t.Fatalf("passed %q and kept %d bytes", out, r.Buffered())
		}
	})
}

// FuzzReport checks that any body can be read, and that writing it again loses no field.
func FuzzReport(f *testing.F) {
	f.Add([]byte("SERROR\x00C40P01\x00?unknown\x00\x00"))
	f.Fuzz(func(t *testing.T, body []byte) {
		once := ParseErrorFields(body).Append(nil, ErrorResponse)
		if twice := ParseErrorFields(once[HeaderSize:]).Append(nil, ErrorResponse); !bytes.Equal(once, twice) {
			t.Fatalf("%q became %q", once, twice)
		}
		if wellFormed := bytes.HasSuffix(body, []byte("x\x00\x00")) && !bytes.Contains(body[:len(body)-1], []byte("\x00\x00")) && body[0] != 0; wellFormed && !bytes.Equal(once[HeaderSize:], body) {
			t.Fatalf("%q became %q", body, once)
		}
	})
}
