package config

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"unicode/utf8"

	"github.com/google/renameio/v2"
)

// WriteOrder replaces the `order` of a config file with that of a suggested config, and creates the file if it is missing.
//
// It edits the text, since encoding the YAML again would lose blank lines, spacing and some comments. An entry that is
// already in the file keeps its comments, key and guarded_by. An entry that the suggestion lacks stays after the entry that
// it followed. Comment lines for which isGenerated returns true come from an earlier suggestion, and are removed.
func WriteOrder(path, suggestion string, isGenerated func(line string) bool) error {
	data, err := ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		// The comments above `order` describe today's traffic, and a later rewrite would leave them stale.
		return renameio.WriteFile(path, []byte(suggestion[strings.Index(suggestion, "\norder:")+1:]), 0o644)
	}
	if err != nil {
		return &Error{"--write", err.Error()}
	}
	changed, err := withOrder(path, string(data), suggestion, isGenerated)
	if err != nil {
		return err
	}
	return replaceFile(path, changed)
}

// replaceFile replaces a file's content atomically. It keeps the owner and permissions, and any symbolic link to the file.
func replaceFile(path, text string) error {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	old, err := os.Stat(path)
	if err != nil {
		return err
	}
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithExistingPermissions())
	if err != nil {
		return err
	}
	defer file.Cleanup() //nolint:errcheck // it does nothing once the file is in place
	owner := old.Sys().(*syscall.Stat_t)
	if err := file.Chown(int(owner.Uid), int(owner.Gid)); err != nil {
		return fmt.Errorf("cannot keep the owner of %s: %w", path, err)
	}
	if _, err := file.WriteString(text); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}

// unicodeLineBreaks are what the YAML reader counts as the end of a line, besides CR and LF.
const unicodeLineBreaks = "\u0085\u2028\u2029"

func withOrder(path, text, suggestion string, isGenerated func(string) bool) (string, error) {
	body, hasBOM := strings.CutPrefix(text, "\ufeff")
	if !utf8.ValidString(body) {
		return "", &Error{path, "it is not UTF-8; save it as that"}
	}
	if strings.ContainsAny(body, unicodeLineBreaks) {
		return "", &Error{path, "it has a Unicode line separator (U+0085, U+2028 or U+2029); replace that with an ordinary line break"}
	}
	file, err := splitOrder(path, strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(body))
	if err != nil {
		return "", err
	}
	suggested, err := splitOrder("the suggestion", suggestion)
	if err != nil {
		return "", err
	}
	for i := range file.entries {
		file.entries[i].comments = slices.DeleteFunc(file.entries[i].comments, isGenerated)
	}
	file.entries = mergeEntries(file.entries, suggested.entries)
	changed := file.String()

	if check, err := splitOrder(path, changed); err != nil || check.others != file.others || len(check.entries) != len(file.entries) {
		return "", &Error{path, "its layout is too unusual to edit safely; run suggest without --write, and paste the order in"}
	}
	if strings.Contains(body, "\r\n") {
		changed = strings.ReplaceAll(changed, "\n", "\r\n")
	} else if strings.Contains(body, "\r") && !strings.Contains(body, "\n") {
		changed = strings.ReplaceAll(changed, "\n", "\r")
	}
	if hasBOM {
		changed = "\ufeff" + changed
	}
	return changed, nil
}

// mergeEntries puts the entries of a file in the suggested order.
func mergeEntries(old, suggested []entryText) (merged []entryText) {
	oldPlace := map[string]int{}
	for i, e := range old {
		oldPlace[tableKey(e.Table)] = i
	}
	isSuggested := map[int]bool{}
	for _, e := range suggested {
		if at, found := oldPlace[tableKey(e.Table)]; found {
			isSuggested[at] = true
		}
	}
	keepUnsuggested := func(from int) {
		for i := from; i < len(old) && !isSuggested[i]; i++ {
			merged = append(merged, old[i])
		}
	}
	keepUnsuggested(0)
	for _, e := range suggested {
		at, found := oldPlace[tableKey(e.Table)]
		if !found {
			merged = append(merged, e)
			continue
		}
		delete(oldPlace, tableKey(e.Table))
		merged = append(merged, old[at].updatedBy(e))
		keepUnsuggested(at + 1)
	}
	return merged
}

// tableKey normalises a table's name for comparison, so that users, "users" and public.users are equal.
func tableKey(name string) string {
	return strings.TrimPrefix(strings.ToLower(strings.ReplaceAll(name, `"`, "")), "public.")
}

func (e OrderEntry) isBareName() bool { return len(e.Key) == 0 && !e.AnyOrder && e.GuardedBy == "" }

// updatedBy returns the entry with the suggestion's comments added. It takes the suggested key and guarded_by only if the
// file's entry has neither.
func (e entryText) updatedBy(suggested entryText) entryText {
	if e.isBareName() && !suggested.isBareName() {
		e.comments = append(e.comments, commentsIn(e.lines)...)
		e.lines = suggested.lines
	}
	e.comments = append(e.comments, suggested.comments...)
	return e
}
