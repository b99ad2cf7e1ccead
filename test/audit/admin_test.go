package audit_test

import (
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"testing"

	"pglockorder/internal/testbed"
)

func TestAdminAnswersOnlyThoseItShould(t *testing.T) {
	t.Parallel()
	const token = "a-token-of-some-length"
	db := testbed.NewDatabase(t, "")
	open, guarded := db.Proxy(t, ""), db.Proxy(t, "admin_token_file: "+testbed.WriteFile(t, "token", token))
	// Without compression, as curl asks.
	client := &http.Client{Transport: &http.Transport{DisableCompression: true, DisableKeepAlives: true}}
	for _, c := range []struct {
		proxy                  *testbed.Proxy
		method, host, password string
		status                 int
	}{
		{open, http.MethodGet, "", "", http.StatusOK},
		{open, http.MethodGet, "elsewhere.example", "", http.StatusForbidden},
		{open, http.MethodPost, "", "", http.StatusMethodNotAllowed},
		{guarded, http.MethodGet, "", "", http.StatusUnauthorized},
		{guarded, http.MethodGet, "", "wrong", http.StatusUnauthorized},
		{guarded, http.MethodGet, "elsewhere.example", token, http.StatusOK},
	} {
		for _, path := range []string{"/", "/live", "/api/findings", "/api/deadlocks", "/api/transactions", "/api/state"} {
			request, err := http.NewRequest(c.method, "http://"+c.proxy.Admin+path, nil)
			testbed.Must(t, err)
			if request.Host = c.host; c.password != "" {
				request.SetBasicAuth("", c.password)
			}
			response, err := client.Do(request)
			testbed.Must(t, err)
			body, err := io.ReadAll(response.Body)
			testbed.Must(t, err)
			testbed.Must(t, response.Body.Close())
			if c.password == "wrong" {
				testbed.Contains(t, string(body), "token is wrong")
			}
			if response.StatusCode != c.status || json.Valid(body) != (c.status == http.StatusOK && strings.HasPrefix(path, "/api")) {
				t.Errorf("%s %s as %q, %q: %s\n%.200s", c.method, path, c.host, c.password, response.Status, body)
			}
		}
	}
}
