package keys

import (
	"bytes"
	"testing"
	"time"
)

// FuzzAppend checks that whatever is read is spelled so that it reads back the same, if it reads at all.
func FuzzAppend(f *testing.F) {
	for kind, text := range map[TypeKind]string{
		Integer: " -12", Numeric: "-1.50e3", Text: "a\x00b", UUID: "{a0eebc99-9c0b4ef8-bb6d6bb9-bd380a11}", Bytes: `a\000\\`,
		Date: "2024-02-29", Timestamp: "2024-01-01T10:00:00.5", Instant: "2024-01-01 10:00+05:30", Boolean: "yes", Enum: "ok",
	} {
		f.Add([]byte(text), byte(kind), false, false)
		f.Add([]byte(`{"`+text+`", NULL}`), byte(kind), false, true)
	}
	f.Add([]byte("\x00\x01\xff\xff\x40\x00\x00\x04\x00\x07"), byte(Numeric), true, false)
	f.Add([]byte("\x00\x00\x00\x01\x00\x00\x00\x00\x00\x00\x00\x15\x00\x00\x00\x01\x00\x00\x00\x01\x00\x00\x00\x02\x00\x07"), byte(Integer), true, true)
	f.Fuzz(func(t *testing.T, data []byte, kind byte, isBinary, isArray bool) {
		typ, settings := Type{Kind: TypeKind(kind) % array, Array: isArray, Labels: map[string]int64{"ok": 1}}, TextSettings{Zone: time.UTC}
		key, ok := settings.Append(nil, typ, Datum{Data: data, Binary: isBinary, As: typ.Kind})
		if !ok || isArray && typ.Kind == Numeric && Format(key) == nil { // huge exponents are too long to spell
			return
		}
		spelled := Format(key)
		if len(spelled) != 1 {
			t.Fatalf("%x is spelled %q", key, spelled)
		}
		if again, ok := settings.Append(nil, typ, Datum{Data: []byte(spelled[0]), As: typ.Kind}); ok && !isArray && !bytes.Equal(again, key) {
			t.Fatalf("%x is spelled %q, which reads as %x", key, spelled, again)
		}
	})
}

// FuzzFormat feeds it what a faulty replica might send.
func FuzzFormat(f *testing.F) {
	for kind := range array + 2 {
		f.Add([]byte{byte(kind)})
		f.Add([]byte{^byte(kind), 0, 1, 2, 3, 4, 5, 6, 7, 8, 0xff, 0xff})
	}
	f.Add([]byte("\x02\x02\xff\xff\xff\xff\xff\xff\xff\xff1\x00"))
	f.Fuzz(func(t *testing.T, key []byte) {
		before := bytes.Clone(key)
		if columns := Format(key); len(columns) > len(key) || !bytes.Equal(key, before) {
			t.Fatalf("%x became %x and %q", before, key, columns)
		}
		if _, offset := Difference(key, key); offset != len(key) {
			t.Fatalf("%x differs from itself at %d", key, offset)
		}
	})
}
