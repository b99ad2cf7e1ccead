package prove

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/audit/scratch"
	"pglockorder/internal/audit/tape"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/rewrite"
)

const (
	// maxOriginals bounds the databases that are copied at their first login, and maxOriginalBytes their total size.
	maxOriginals     = 32
	maxOriginalBytes = 2 << 30
)

// noCopy is the number of a database that could not be copied.
const noCopy = -1

// A Recording is a suite's statements, with a copy of each of its databases as that was at its first login.
type Recording struct {
	workshop *scratch.Workshop
	tape     *tape.Tape
	role     string

	mu        sync.Mutex
	originals []*original
	byOID     map[string]int // an index into originals, or noCopy
	bytes     int64
	notCopied map[string]error // by name
	notes     []string
}

// An original is one of the suite's databases. If the suite drops one and makes another of that name, they are two.
type original struct {
	name, copy string
}

// Record prepares to record a suite. The caller must call Close.
func Record(ctx context.Context, upstream *pgconn.Config) (*Recording, error) {
	t, err := tape.New()
	if err != nil {
		return nil, err
	}
	workshop, err := scratch.Open(ctx, upstream)
	if errors.Is(err, scratch.ErrNoCreateDB) {
		err = fmt.Errorf("it works on copies of the suite's databases, and %w: ALTER ROLE %s CREATEDB", err, lexer.QuoteName(upstream.User))
	}
	if err != nil {
		t.Close()
		return nil, err
	}
	return &Recording{workshop: workshop, tape: t, role: upstream.User, byOID: map[string]int{}, notCopied: map[string]error{}}, nil
}

// Close drops the copies and the statements.
func (r *Recording) Close() error {
	r.tape.Close()
	return r.workshop.Close()
}

// Login is called before a client is connected to the server. It returns nil if the session is not to be recorded.
// makeWay closes the proxy's own connections to a database, until the function that it returns is called.
func (r *Recording) Login(ctx context.Context, parameters map[string]string, makeWay func(databases []string) func()) *tape.Listener {
	r.mu.Lock()
	defer r.mu.Unlock()
	name := cmp.Or(parameters["database"], parameters["user"])
	found, err := r.workshop.Ask(ctx, `SELECT d.oid, setting FROM pg_database d
		LEFT JOIN (SELECT setdatabase, setrole, unnest(setconfig) setting FROM pg_db_role_setting) s
		  ON setdatabase IN (0, d.oid) AND setrole IN (0, (SELECT oid FROM pg_roles WHERE rolname = $2))
		WHERE datname = $1 ORDER BY setrole, setdatabase`, name, parameters["user"])
	if err != nil || len(found) == 0 || parameters["replication"] != "" {
		return nil
	}
	oid := found[0][0]
	if _, isKnown := r.byOID[oid]; !isKnown {
		r.byOID[oid] = len(r.originals)
		if err := r.copyOriginal(ctx, name, makeWay); err != nil {
			r.byOID[oid] = noCopy // its sessions are still followed, since they may make other databases
			r.notCopied[name] = err
		}
	}
	var defaults []string
	for _, row := range found {
		defaults = append(defaults, row[1])
	}
	return r.tape.Listen(r.byOID[oid], r.settingsOf(parameters, defaults))
}

func (r *Recording) copyOriginal(ctx context.Context, name string, makeWay func([]string) func()) error {
	size, err := r.workshop.Ask(ctx, "SELECT pg_database_size($1::name)", name)
	if err != nil {
		return err
	}
	var bytes int64
	_, _ = fmt.Sscan(size[0][0], &bytes)
	if len(r.originals) == maxOriginals || r.bytes+bytes > maxOriginalBytes {
		return fmt.Errorf("the limit is %d databases, of %d GiB in all", maxOriginals, maxOriginalBytes>>30)
	}
	defer makeWay([]string{name})()
	const glance, patience = 100 * time.Millisecond, 2 * time.Second
	source := name
	if template, isKnown := r.tape.TemplateOf(name); isKnown && r.awaitEmpty(ctx, name, glance) != nil {
		source = template // the suite has just made the database from that
	}
	if err := r.awaitEmpty(ctx, source, patience); err != nil {
		return err
	}
	copied, err := r.workshop.Copy(ctx, source)
	if err == nil {
		r.originals = append(r.originals, &original{name, copied})
		r.bytes += bytes
	}
	return err
}

// awaitEmpty gives sessions that are leaving a database a moment to go. CREATE DATABASE would wait five seconds for them, and
// keep all logins out meanwhile.
func (r *Recording) awaitEmpty(ctx context.Context, name string, patience time.Duration) error {
	const pause = 10 * time.Millisecond
	_, err := backoff.Retry(ctx, func() (struct{}, error) {
		others, err := r.workshop.Ask(ctx, "SELECT FROM pg_stat_activity WHERE datname = $1 AND usesysid IS NOT NULL", name)
		if err == nil && len(others) > 0 {
			err = errors.New("other sessions were connected to it at the suite's first login")
		}
		return struct{}{}, err
	}, backoff.WithBackOff(backoff.NewConstantBackOff(pause)), backoff.WithMaxElapsedTime(patience))
	return err
}

func (r *Recording) note(text string) {
	if !slices.Contains(r.notes, text) && len(r.notes) < maxOriginals {
		r.notes = append(r.notes, text)
	}
}

// option matches a setting in the start-up parameter `options`.
var option = regexp.MustCompile(`(?:-c\s*|--)((?:\\.|\S)+)`)

// settingsOf returns the statements that make a session like a client's. Each of the defaults is name=value.
func (r *Recording) settingsOf(parameters map[string]string, defaults []string) (settings []string) {
	for _, match := range option.FindAllStringSubmatch(parameters["options"], -1) {
		defaults = append(defaults, strings.ReplaceAll(match[1], `\ `, " "))
	}
	for _, name := range slices.Sorted(maps.Keys(parameters)) {
		if !slices.Contains([]string{"user", "database", "options"}, name) && !strings.HasPrefix(name, "_pq_.") {
			defaults = append(defaults, name+"="+parameters[name])
		}
	}
	if parameters["user"] != r.role {
		defaults = append(defaults, "role="+parameters["user"])
	}
	for _, setting := range defaults {
		if name, value, isSet := strings.Cut(setting, "="); isSet && name != "application_name" {
			settings = append(settings, fmt.Sprintf("SELECT set_config(%s, %s, false)", rewrite.Quote(name), rewrite.Quote(value)))
		}
	}
	return settings
}
