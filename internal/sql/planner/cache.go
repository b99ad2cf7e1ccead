package planner

import (
	"hash/maphash"
	"slices"
	"sync/atomic"
	"time"

	"github.com/maypok86/otter/v2"

	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/lexer"
)

// maxCacheBytes bounds the memory of the cached plans. It has room for some tens of thousands.
const maxCacheBytes = 48 << 20

// A Cache keeps plans by shape, search path and schema.
type Cache struct {
	plans *otter.Cache[uint64, *Plan]
	// hot holds recently used plans in front of the otter cache, whose bookkeeping wakes another thread every few reads.
	hot    [2048]atomic.Pointer[Plan]
	parses atomic.Uint64
}

// NewCache returns an empty cache.
func NewCache() *Cache {
	return &Cache{plans: otter.Must(&otter.Options[uint64, *Plan]{
		MaximumWeight: maxCacheBytes,
		Weigher: func(_ uint64, p *Plan) uint32 {
			const perPlan, perTarget = 700, 700
			return uint32(perPlan + len(p.shape) + len(p.Shape) + len(p.Source.ShortForm) + perTarget*len(p.targets))
		},
	})}
}

// Parses counts the calls of the parser.
func (c *Cache) Parses() uint64 { return c.parses.Load() }

// identityOf returns the text that a statement's plan is cached under: its shape or, for a DO block, whose code is a literal,
// its whole text.
func identityOf(st *lexer.Statement) []byte {
	if st.IsBlock() {
		return st.Text
	}
	return st.Shape
}

func cacheKey(st *lexer.Statement, s *Schema, path *Path) uint64 {
	return maphash.Bytes(seed, identityOf(st)) ^ path.hash ^ s.id*0x9e3779b97f4a7c15
}

// Find returns the plan for a statement if it is cached, or if the statement has a lexer.Flaw. Otherwise it returns nil. It
// never calls the parser.
func (c *Cache) Find(st *lexer.Statement, s *Schema, path *Path) *Plan {
	if st.Flaw != "" {
		return newPlan(st, s, path, GapReason(st.Flaw))
	}
	key := cacheKey(st, s, path)
	fits := func(p *Plan) bool { return p != nil && p.shape == string(identityOf(st)) && p.Fits(s, path) }
	hot := &c.hot[key%uint64(len(c.hot))]
	if p := hot.Load(); fits(p) {
		return p
	}
	p, _ := c.plans.GetIfPresent(key)
	if !fits(p) {
		return nil
	}
	if len(p.shape) <= lexer.MaxShown {
		hot.Store(p)
	}
	return p
}

// Make returns the plan for a statement, calling the parser if need be, which can take milliseconds.
// It does not wait for the catalog: see Plan.Unread.
func (c *Cache) Make(st *lexer.Statement, s *Schema, path *Path) *Plan {
	if p := c.Find(st, s, path); p != nil {
		return p
	}
	p := newPlan(st, s, path, NotParsed)
	p.shape = string(identityOf(st))
	c.parses.Add(1)
	build(p, st, s, path)
	c.plans.Set(cacheKey(st, s, path), p)
	return p
}

// MakeBy is Make, but waits for the catalog to read the entries that the plan lacked and then plans again. It repeats that
// until the plan lacks none or the deadline passes.
func (c *Cache) MakeBy(deadline time.Time, st *lexer.Statement, s *Schema, path *Path) *Plan {
	plan := c.Make(st, s, path)
	for len(plan.Unread()) > 0 && time.Now().Before(deadline) && s.Catalog.Await(plan.Unread(), time.Until(deadline)) {
		plan = c.Make(st, s, path)
	}
	return plan
}

// newPlan returns a plan without locks, holding only what the lexer can tell from the statement's keywords.
func newPlan(st *lexer.Statement, s *Schema, path *Path, gap GapReason) *Plan {
	p := &Plan{
		Fingerprint: st.Fingerprint(),
		Shape:       lexer.ShapeText(st.Shape),
		Gap:         gap,
		Hidden:      true,
		effects:     effects{DDL: st.DDL()},
		origin:      origin{schema: s.id, path: path.hash},
	}
	if p.DDL.Changes {
		p.Changes = changesOf(st, path)
	}
	return p
}

// maxChangedNames bounds the pairs of schema and name that one statement makes the catalog look at.
const maxChangedNames = 8192

func changesOf(st *lexer.Statement, path *Path) *catalog.Changes {
	reach := st.Reach()
	changes := &catalog.Changes{Names: reach.Names, In: slices.Concat(reach.Qualifiers, path.schemas), Routines: reach.Routines}
	// With an unknown path, a name could be in any schema.
	if reach.Unknown || len(path.schemas) == 0 && len(reach.Qualifiers) == 0 || len(changes.Names)*len(changes.In) > maxChangedNames {
		return catalog.Everything
	}
	if reach.Schemas {
		changes.Schemas = reach.Names
	}
	return changes
}

// Close ends the cache's background work.
func (c *Cache) Close() { c.plans.StopAllGoroutines() }
