package audit_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/testbed"
)

func TestStateOutlivesRestartsAndHoldsNoValues(t *testing.T) {
	t.Parallel()
	db, path := testbed.NewDatabase(t, shop+"INSERT INTO users VALUES (770077, 0, 'secret1'), (880088, 0, 'secret2')"), filepath.Join(t.TempDir(), "state")
	for _, transaction := range []string{"a1; b1", "b1; c1", "c1; a1"} {
		p := db.Serve(t, "values: all", "--state", path)
		c := p.Connect(t)
		c.Must(script(transaction, "@880088; @770077", "@hashtext('secret3'); DO $$BEGIN PERFORM 'secret4';END $$",
			"UPDATE users SET n = 990099 WHERE email = 'secret2'; UPDATE users SET n = 1 WHERE email = E'secret1'", "ALTER TABLE users ALTER email SET DEFAULT 'secret5'"))
		c.Must("UPDATE users SET email = email WHERE email LIKE $1", "secret%")
		c.Fails("42601", "UPDATE 'secret6")
		p.Stop()
	}
	r := reportOf(t, path)
	same(t, "ring", r.Errors()[0].Tables, []string{"a", "b", "c"})
	same(t, "count", only(t, r, "row_order").Count, 3)
	testbed.Lacks(t, read(t, path), "secret", "770077", "880088", "990099")
	info, err := os.Stat(path)
	testbed.Must(t, err)
	same(t, "permissions", info.Mode().Perm(), 0o600)
}

func TestStateIsWholeAfterKill(t *testing.T) {
	t.Parallel()
	db, path := testbed.NewDatabase(t, shop), filepath.Join(t.TempDir(), "state")
	p := db.Serve(t, "", "--state", path)
	c := p.Connect(t)
	// What a reader finds at any moment is what a kill at that moment would leave.
	testbed.Eventually(t, "the ring is saved", func() bool {
		c.Must(ring)
		state, err := store.Load(path)
		testbed.Must(t, err)
		return len(predict.Analyse(state).Errors()) > 0
	})
	testbed.Must(t, p.Process.Process.Kill())
	p.Stop()
	only(t, db.Serve(t, "", "--state", path).Report(), store.PotentialDeadlock)
}

func TestALinkToAStateIsThatState(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	folder := t.TempDir()
	path, link := filepath.Join(folder, "state.json"), filepath.Join(folder, "link.json")
	testbed.Must(t, os.Symlink("state.json", link))
	p := db.Serve(t, "", "--state", link)
	second := run(t, 2, "serve", "--upstream="+db.DSN(), "--listen=127.0.0.1:0", "--admin=off", "--state", path)
	testbed.Contains(t, second, "another pglockorder is using it")

	p.Connect(t).Must(ring)
	p.Stop()
	only(t, reportOf(t, path), store.PotentialDeadlock)
	_, err := os.Readlink(link)
	testbed.Must(t, err)
}

func TestAnEmptyStateIsNoAllClear(t *testing.T) {
	t.Parallel()
	folder := t.TempDir()
	state, config := filepath.Join(folder, "state.json"), filepath.Join(folder, "config.yaml")
	testbed.NewDatabase(t, "").Serve(t, "", "--state", state).Stop()
	testbed.Contains(t, run(t, 0, "report", state), "No statement has been seen")
	testbed.Contains(t, run(t, 1, "suggest", "--write", config, state), "No statement has been seen")
	if _, err := os.Stat(config); err == nil {
		t.Error("an order was written from no traffic")
	}
}

func TestBadStateIsRefusedAndLeftAlone(t *testing.T) {
	t.Parallel()
	upstream, good := "--upstream="+testbed.NewDatabase(t, "").DSN(), read(t, "testdata/state-v1.json")
	for _, c := range [][2]string{
		{"", "damaged"},
		{good[:len(good)/2], "damaged"},
		{good[:len(good)-2], "damaged"},
		{good + good, "damaged"},
		{strings.Replace(good, `"edges":[[`, `"edges":[[9999,`, 1), "damaged"},
		{strings.Replace(good, `"version":1`, `"version":99,"coverage":"otherwise"`, 1), "newer pglockorder"},
		{strings.Replace(strings.ReplaceAll(good, "FOR NO KEY", "FOR ANY"), `"version":1`, `"version":99`, 1), "newer pglockorder"},
		{read(t, "testdata/baseline-v1.json"), "not a pglockorder state"},
	} {
		path := testbed.WriteFile(t, "state", c[0])
		testbed.Contains(t, run(t, 2, "serve", upstream, "--listen=127.0.0.1:0", "--admin=off", "--state", path), path, c[1])
		testbed.Contains(t, run(t, 2, "check", upstream, "--state", path, "--", "true"), path, c[1])
		testbed.Contains(t, run(t, 1, "report", path), path, c[1])
		same(t, "file", read(t, path), c[0])
	}
	nowhere := filepath.Join(t.TempDir(), "missing", "state")
	testbed.Contains(t, run(t, 2, "serve", upstream, "--listen=127.0.0.1:0", "--admin=off", "--state", nowhere), nowhere)
}

func TestReportMergesFilesAndReplicas(t *testing.T) {
	t.Parallel()
	db, path, token := testbed.NewDatabase(t, shop), filepath.Join(t.TempDir(), "state"), testbed.WriteFile(t, "token", "a-token-of-some-length\n")
	stopped, open, guarded := db.Serve(t, "", "--state", path), db.Proxy(t, ""), db.Proxy(t, "admin_token_file: "+token)
	stopped.Connect(t, "application_name=one").Must(script("a1; b1"))
	stopped.Stop()
	open.Connect(t, "application_name=two").Must(script("b1; c1"))
	guarded.Connect(t, "application_name=three").Must(script("c1; UPDATE a SET n = 1 WHERE id = 1 /* <b>\x1b[2Jjob.rb:3 */"))
	sources := []string{"--token-file", token, path, "http://" + open.Admin + "/", "http://" + guarded.Admin + "/api/state"}

	same(t, "without the third", len(reportOf(t, sources[:4]...).Findings), 0)
	f := only(t, reportOf(t, sources...), store.PotentialDeadlock)
	same(t, "applications", f.Applications, []string{"one", "three", "two"})
	text, page := run(t, 0, append([]string{"report"}, sources...)...), run(t, 0, append([]string{"report", "--format=html"}, sources...)...)
	for _, output := range []string{text, page} {
		testbed.Contains(t, output, f.ID, "job.rb:3", "Transaction 3", "100.0% of 12 statements")
	}
	testbed.Contains(t, text, "a -> b -> c -> a", "| Transaction 2")
	testbed.Lacks(t, text, "\x1b")
	testbed.Lacks(t, page, "<b>\x1b", "src=", `="http`)

	testbed.Contains(t, run(t, 1, "report", "http://"+guarded.Admin), guarded.Admin, "--token-file")
	testbed.Contains(t, run(t, 1, "report", open.Admin), "http://"+open.Admin)
	testbed.Contains(t, run(t, 1, "report", "http://"+stopped.Admin), stopped.Admin)
	run(t, 2, "report")
	run(t, 2, "report", "--format=pdf", path)
}

// The files in testdata were written by the first release. Never write them again.
func TestVersion1FilesStillOpen(t *testing.T) {
	t.Parallel()
	var found []string
	state, err := store.Load("testdata/state-v1.json")
	testbed.Must(t, err)
	r := predict.Analyse(state)
	for _, f := range r.Parts {
		found = append(found, fmt.Sprintln(f.ID, f.Kind, f.Tables, f.Count))
	}
	same(t, "findings", slices.Sorted(slices.Values(found)), slices.Sorted(strings.Lines(read(t, "testdata/state-v1.findings"))))
	db := testbed.NewDatabase(t, shop)
	output := run(t, 0, checkArgs(t, db, read(t, "testdata/v1.sql"), "--config=testdata/v1.yaml", "--baseline=testdata/baseline-v1.json")...)
	testbed.Contains(t, output, fmt.Sprintf("accepts %d errors", len(r.Errors())))
}
