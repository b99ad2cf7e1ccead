package admin

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"

	"pglockorder/internal/audit/store"
)

// StatePath is where a server gives its audit state.
const StatePath = "/api/state"

// get fetches a URL with the admin token. It follows no redirects, so that the token is never sent to another address.
func get(ctx context.Context, transport http.RoundTripper, from *url.URL, token string) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, from.String(), nil)
	if err != nil {
		return nil, err
	}
	if password, given := from.User.Password(); given {
		token = password
	}
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusUnauthorized && token != "" {
		return nil, errors.New("the admin token is wrong; pass the one in its admin_token_file")
	}
	if response.StatusCode == http.StatusUnauthorized {
		return nil, errors.New("it needs its admin token; pass --token-file")
	}
	if response.StatusCode == http.StatusForbidden {
		return nil, errors.New("without admin_token_file, it serves only its own OS user and root, at 127.0.0.1 or localhost; set that, and pass --token-file")
	}
	return nil, fmt.Errorf("it answered %s; give the admin address of a pglockorder", response.Status)
}

// FetchState reads the audit state of the server at an admin URL.
func FetchState(ctx context.Context, address, token string) (*store.State, error) {
	from, err := url.Parse(address)
	if err != nil {
		return nil, errors.New("a source is not a valid URL; write it as http://HOST:9433")
	}
	name := from.Redacted()
	from.Path = strings.TrimSuffix(strings.TrimSuffix(from.Path, "/"), StatePath) + StatePath
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	body, err := get(ctx, http.DefaultTransport, from, token)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	defer body.Close()
	state, err := store.Read(body)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return state, nil
}
