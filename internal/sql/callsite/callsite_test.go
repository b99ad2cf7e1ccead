package callsite

import (
	"strings"
	"testing"

	"pglockorder/internal/sql/lexer"
)

var sites = map[string]Location{
	"SELECT 1 /*action='create',controller='orders',source_location='app%2Fmodels%2Forder.rb%3A41'*/": {"orders#create", "app/models/order.rb", 41},
	"SELECT 1 /*application:Shop,controller:orders,action:pay,line:/app/order.rb:7:in `pay'*/":        {"orders#pay", "/app/order.rb", 7},
	"/*job='MailJob',file='jobs%%2Fmail.py',line='12'*/ SELECT 1":                                     {"MailJob", "jobs/mail.py", 12},
	"SELECT 1 /*route='%2Fcarts%2F%3Aid'*/":                                                           {Name: "/carts/:id"},
	"SELECT 1 -- pay.go:9":                                                                            {File: "pay.go", Line: 9},
	"SELECT 1 /* at pay (app/(shop)/route.ts:41:7) */":                                                {File: "app/(shop)/route.ts", Line: 41},
	"SELECT 1 /*db_host='db.internal%3A5432'*/":                                                       {},
	"SELECT '/* pay.go:9 */'":                                                                         {},
}

func TestOf(t *testing.T) {
	for sql, want := range sites {
		if got := Of(sql); got != want {
			t.Errorf("%s: got %+v, want %+v", sql, got, want)
		}
	}
}

func TestCallSitesOutliveRedaction(t *testing.T) {
	for sql, want := range sites {
		redacted := lexer.Redacted([]byte(sql+" /*user_email='ann@example.org'*/"), lexer.Dialect{})
		if got := Of(redacted); got != want {
			t.Errorf("%s: got %+v, want %+v", redacted, got, want)
		}
	}
}

func FuzzOf(f *testing.F) {
	for sql := range sites {
		f.Add(sql)
	}
	f.Fuzz(func(t *testing.T, sql string) {
		hasComment := strings.Contains(sql, "/*") || strings.Contains(sql, "--")
		if site := Of(sql); !hasComment && site != (Location{}) {
			t.Errorf("%q gives %+v", sql, site)
		}
	})
}
