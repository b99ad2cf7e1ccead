package config

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const suggestion = `# Suggested.
order:
  - users
  # CHANGE: new
  - orders
  - table: items
    guarded_by: orders
`

func isChange(line string) bool { return strings.Contains(line, "# CHANGE") }

func TestWriteOrderKeepsTheRest(t *testing.T) {
	const entries = "  - users\n  # CHANGE: new\n  - orders\n  - table: items\n    guarded_by: orders\n"
	for name, c := range map[string]struct{ before, after string }{
		"no order":       {"mode:   guard # why\n\ntls: {}", "mode:   guard # why\n\ntls: {}\norder:\n" + entries},
		"empty":          {"order: [] # later\nmode: guard\n", "order:  # later\n" + entries + "mode: guard\n"},
		"only a comment": {"# nothing yet\n", "# nothing yet\norder:\n" + entries},
		"block": {
			"# top\nmode: guard\n\nOrder:  # first locked first\n# CHANGE: old\n- orders # busy\n- rare\n\n# people\n- table: users\n  # as shown\n  key: email\n- items # lines\n\n# of values\nvalues: none\n",
			"# top\nmode: guard\n\norder:  # first locked first\n\n# people\n- table: users\n  # as shown\n  key: email\n# CHANGE: new\n- orders # busy\n- rare\n# lines\n- table: items\n  guarded_by: orders\n\n# of values\nvalues: none\n",
		},
		"flow": {
			"order: [rare, {table: orders, key: none}, # mine\n  users]\nmode: guard\n",
			"order:  # mine\n  - rare\n  - users\n  # CHANGE: new\n  - {table: orders, key: none}\n  - table: items\n    guarded_by: orders\nmode: guard\n",
		},
		"bare CR":         {"mode: guard\rorder:\r  - orders\r", "mode: guard\rorder:\r" + strings.ReplaceAll(entries, "\n", "\r")},
		"mixed line ends": {"mode: guard\r# note\rorder:\n  - orders\n", "mode: guard\n# note\norder:\n" + entries},
		"Windows":         {"\ufeffmode: guard\r\norder:\r\n  - orders\r\n", "\ufeffmode: guard\r\norder:\r\n" + strings.ReplaceAll(entries, "\n", "\r\n")},
	} {
		t.Run(name, func(t *testing.T) {
			path, link := filepath.Join(t.TempDir(), "real.yaml"), filepath.Join(t.TempDir(), "link.yaml")
			must(t, os.WriteFile(path, []byte(c.before), 0o640))
			must(t, os.Symlink(path, link))
			for range 2 { // a second run changes nothing
				must(t, WriteOrder(link, suggestion, isChange))
				got, err := os.ReadFile(path)
				must(t, err)
				if string(got) != c.after {
					t.Fatalf("got\n%s\nwant\n%s", got, c.after)
				}
			}
			info, err := os.Stat(path)
			must(t, err)
			if info.Mode() != 0o640 {
				t.Errorf("the mode is now %s", info.Mode())
			}
		})
	}
}

func TestWriteOrderLeavesWhatItCannotEdit(t *testing.T) {
	for text, says := range map[string]string{
		`{"mode": "guard"}`:       "one `key: value` a line",
		"mode: [guard\n":          "must be YAML",
		"# a\u2028order: [a]\n":   "line separator",
		"order: users\n":          "expected a list",
		"\xff\xfem\x00:\x00":      "not UTF-8",
		"mode: guard\n...\n# end": "too unusual",
	} {
		path := filepath.Join(t.TempDir(), "c.yaml")
		must(t, os.WriteFile(path, []byte(text), 0o600))
		err := WriteOrder(path, suggestion, isChange)
		if kept, _ := os.ReadFile(path); err == nil || !strings.Contains(err.Error(), says) || string(kept) != text {
			t.Errorf("%q: got %v, and the file holds %q", text, err, kept)
		}
	}
}

func TestWriteOrderGivesANewFileNoHeadingThatCouldGoStale(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new.yaml")
	must(t, WriteOrder(path, "# transactions seen: 2\norder:\n  - users\n", isChange))
	got, err := os.ReadFile(path)
	must(t, err)
	if string(got) != "order:\n  - users\n" {
		t.Errorf("got %q", got)
	}
}

func FuzzWithOrder(f *testing.F) {
	f.Add("mode: guard\norder:\n- a # x\n- table: b\n  key: [c]\nvalues: none\n")
	f.Add("order: [a,\n b]\n")
	f.Fuzz(func(t *testing.T, text string) {
		changed, err := withOrder("c.yaml", text, suggestion, isChange)
		if err == nil && !strings.Contains(strings.ToLower(changed), "users") {
			t.Errorf("%q became %q", text, changed)
		}
	})
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
