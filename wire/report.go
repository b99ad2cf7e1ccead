package wire

import (
	"slices"
	"strings"
)

// A Field names a part of an error or a notice.
type Field byte

// The fields that the proxy reads or writes.
const (
	LocalSeverity Field = 'S'
	Severity      Field = 'V'
	Code          Field = 'C'
	Message       Field = 'M'
	Detail        Field = 'D'
	Hint          Field = 'H'
	Position      Field = 'P'
	Where         Field = 'W'
	SchemaName    Field = 's'
	TableName     Field = 't'
	Constraint    Field = 'n'
	Routine       Field = 'R'
)

// ErrorFields is an ErrorResponse or a NoticeResponse. Unlike pgproto3's types, it keeps all fields, known or not, in their
// order.
type ErrorFields struct {
	fields []reportField
}

type reportField struct {
	name  Field
	value string
}

// ParseErrorFields reads the body of an ErrorResponse or a NoticeResponse.
func ParseErrorFields(body []byte) *ErrorFields {
	r := &ErrorFields{}
	for c := Read(body); len(c.Rest()) > 1; {
		r.fields = append(r.fields, reportField{Field(c.Bytes(1)[0]), string(c.Text())})
	}
	return r
}

func (r *ErrorFields) find(name Field) int {
	return slices.IndexFunc(r.fields, func(f reportField) bool { return f.name == name })
}

// Get returns a field, or "".
func (r *ErrorFields) Get(name Field) string {
	if i := r.find(name); i >= 0 {
		return r.fields[i].value
	}
	return ""
}

// Set gives a field a value, or removes it if that is empty. A zero byte would end the field, so it is dropped.
func (r *ErrorFields) Set(name Field, value string) *ErrorFields {
	value = strings.ReplaceAll(value, "\x00", "")
	switch i := r.find(name); {
	case i >= 0 && value == "":
		r.fields = slices.Delete(r.fields, i, i+1)
	case i >= 0:
		r.fields[i].value = value
	case value != "":
		r.fields = append(r.fields, reportField{name, value})
	}
	return r
}

// Extend adds text to a field, after a separator if the field has some already.
func (r *ErrorFields) Extend(name Field, separator, text string) *ErrorFields {
	if old := r.Get(name); old != "" && text != "" {
		text = old + separator + text
	} else if text == "" {
		text = old
	}
	return r.Set(name, text)
}

// Fatal reports whether the server closes the connection after this error.
func (r *ErrorFields) Fatal() bool {
	severity := r.Get(Severity)
	return severity == "FATAL" || severity == "PANIC"
}

// Append appends the fields as a message of the given type.
func (r *ErrorFields) Append(out []byte, kind byte) []byte {
	var body []byte
	for _, f := range r.fields {
		body = append(append(append(body, byte(f.name)), f.value...), 0)
	}
	return Append(out, kind, append(body, 0))
}
