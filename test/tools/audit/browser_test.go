//go:build tools

package audit_test

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/chromedp"

	"pglockorder/internal/testbed"
)

var screenshots = flag.String("screenshots", "", "a folder to put pictures of the pages in")

type browser struct {
	t   *testing.T
	ctx context.Context

	mu       sync.Mutex
	requests []string
}

func newBrowser(t *testing.T) *browser {
	path, err := exec.LookPath("chromium")
	testbed.Must(t, err)
	options := []chromedp.ExecAllocatorOption{
		chromedp.ExecPath(path), chromedp.Headless, chromedp.DisableGPU, chromedp.NoFirstRun, chromedp.WSURLReadTimeout(2 * testbed.Timeout),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0),
	}
	for _, name := range []string{"disable-quic", "disable-background-networking", "disable-component-update", "disable-sync"} {
		options = append(options, chromedp.Flag(name, true))
	}
	ctx, cancel := context.WithTimeout(context.Background(), 5*testbed.Timeout)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, options...)
	t.Cleanup(cancel)
	b := &browser{t: t}
	b.ctx, cancel = chromedp.NewContext(ctx, chromedp.WithListener(func(event any) {
		if sent, ok := event.(*network.EventRequestWillBeSent); ok && !strings.HasPrefix(sent.Request.URL, "data:") {
			b.mu.Lock()
			defer b.mu.Unlock()
			b.requests = append(b.requests, sent.Request.URL)
		}
	}))
	t.Cleanup(cancel)
	return b
}

func evaluate[T any](b *browser, expression string) T {
	b.t.Helper()
	value, err := chromedp.Run(b.ctx, chromedp.Evaluate[T](expression))
	testbed.Must(b.t, err)
	return value
}

func (b *browser) text(selector string) string {
	return evaluate[string](b, fmt.Sprintf("[...document.querySelectorAll(%q)].map(e => e.textContent).join('\\n')", selector))
}

func (b *browser) expect(selector string, want int) {
	b.t.Helper()
	if got := evaluate[int](b, fmt.Sprintf("document.querySelectorAll(%q).length", selector)); got != want {
		b.t.Errorf("%d of %s, want %d", got, selector, want)
	}
}

// await waits for an expression to be true.
func (b *browser) await(expression string) {
	b.t.Helper()
	testbed.Eventually(b.t, expression, func() bool {
		holds, err := chromedp.Run(b.ctx, chromedp.Evaluate[bool]("!!("+expression+")"))
		return err == nil && holds // it fails while the page reloads
	})
}

// shown gives the text that a reader sees.
func (b *browser) shown() string { return evaluate[string](b, "document.body.innerText") }

func (b *browser) awaitShown(text string) {
	b.t.Helper()
	b.await(fmt.Sprintf("document.body.innerText.includes(%q)", text))
}

// press focuses something and presses Enter.
func (b *browser) press(selector string) {
	b.t.Helper()
	b.await(fmt.Sprintf("(e => (e.focus(), document.activeElement == e))(document.querySelector(%q))", selector))
	testbed.Must(b.t, chromedp.Do(b.ctx, chromedp.KeyEvent("\r")))
}

func (b *browser) open(url string, width int64) {
	b.t.Helper()
	testbed.Must(b.t, chromedp.Do(b.ctx, chromedp.Navigate("about:blank")))
	b.mu.Lock()
	b.requests = nil
	b.mu.Unlock()
	testbed.Must(b.t, chromedp.Do(b.ctx, chromedp.EmulateViewport(width, 800), chromedp.Navigate(url)))
}

// inspect checks that the page has asked for nothing but itself, has run no user's markup, and fits the window.
func (b *browser) inspect(name string) {
	b.t.Helper()
	b.expect("script", 1)
	b.expect("img, iframe", 0)
	if !evaluate[bool](b, "document.title.endsWith(' - pglockorder') && document.documentElement.scrollWidth <= innerWidth") {
		b.t.Errorf("%s has lost its title, or is wider than the window", name)
	}
	if *screenshots != "" {
		picture, err := chromedp.Run(b.ctx, chromedp.FullScreenshot(100))
		testbed.Must(b.t, err)
		testbed.Must(b.t, os.WriteFile(filepath.Join(*screenshots, name+".png"), picture, 0o600))
	}
	own := evaluate[string](b, "location.href.split('#')[0]")
	b.mu.Lock()
	defer b.mu.Unlock()
	if slices.ContainsFunc(b.requests, func(url string) bool { return url != own && url != own+"live" }) {
		b.t.Errorf("%s asked for %q", name, b.requests)
	}
}
