package lexer

import (
	"strings"
	"testing"
)

var redactedComments = map[string]string{
	"x /*action='a',traceparent='00-4bf9-00f0-01',controller='c'*/": "x /*action='a',controller='c'*/",
	"x /*user_email='ann%40example.org'*/":                          "x",
	"/*user_email='ann'*/x/*tenant=7*/y":                            "x y",
	"x /*application:Shop,user:Smith, Ann,line:/app/order.rb:7*/":   "x /*line:/app/order.rb:7*/",
	"x /*controller:orders user:ann*/":                              "x /*controller:orders*/",
	`x /* {"user": "ann", "job": "nightly"} */`:                     `x /*"job": "nightly"*/`,
	"x /* refund.go:17 user_id=42 */":                               "x /*refund.go:17*/",
	"x /* nightly import, tenant = 'it\\'s secret' */":              "x /*nightly import*/",
	"x /*caller='pay.go:9',db_host='db.internal:5432'*/":            "x /*caller='pay.go:9'*/",
	"x -- AND email = 'ann@example.org'\ny":                         "x /*AND*/\ny",

	"x /* step 1 */":                    "x /* step 1 */",
	"x /* app/models/order.rb:41 */":    "x /* app/models/order.rb:41 */",
	"x /* Billing::Refund#call */":      "x /* Billing::Refund#call */",
	"-- name: GetAuthor :one\nx":        "-- name: GetAuthor :one\nx",
	"x /*line:/app/pay.rb:7:in `pay'*/": "x /*line:/app/pay.rb:7:in `pay'*/",
}

func TestCommentsKeepOnlyPlainTextAndCallSites(t *testing.T) {
	for sql, want := range redactedComments {
		if got := Redacted([]byte(sql), Dialect{}); got != want {
			t.Errorf("%q: got %q, want %q", sql, got, want)
		}
	}
}

func FuzzCommentStaysOneComment(f *testing.F) {
	for sql := range redactedComments {
		f.Add(sql)
	}
	f.Add("-- a */ b /, user=ann")
	f.Fuzz(func(t *testing.T, sql string) {
		var d Dialect
		text := []byte(sql)
		for kind, start, stop := d.next(text, 0); kind != end; kind, start, stop = d.next(text, stop) {
			if kind != comment {
				continue
			}
			kept := withoutPrivateTags(text[start:stop])
			if keptKind, _, keptStop := d.next(kept, 0); kept != nil && (keptKind != comment || keptStop != len(kept)) {
				t.Errorf("%q becomes %q", text[start:stop], kept)
			}
		}
	})
}

func TestLeadingKeywords(t *testing.T) {
	for sql, want := range map[string]string{
		"/* a.go:1 */ insert into people VALUES (1, 'O'Brien')": "INSERT INTO ...",
		`ALTER ROLE r PASSWORD "secret"`:                        "ALTER ROLE ...",
		"Brien', 'ann@example.org')":                            "...",
	} {
		if got := LeadingKeywords([]byte(sql)); got != want {
			t.Errorf("%s: got %q, want %q", sql, got, want)
		}
	}
	if got := string(Unambiguous([]byte("INSERT INTO people VALUES (1, 'O'Brien', 'ann')"))); strings.Contains(got, "Brien") {
		t.Errorf("got %q", got)
	}
}
