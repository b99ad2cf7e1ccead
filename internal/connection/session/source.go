package session

import (
	"bytes"
	"hash/maphash"
	"sync"

	"pglockorder/internal/sql/lexer"
)

// A source is the SQL text of a prepared statement, with the lexer's results. An application prepares the same SQL on each
// of its connections, so named statements share one source, which must not be modified once shared.
type source struct {
	text      []byte
	dialect   lexer.Dialect
	statement lexer.Statement
	command   lexer.Command

	hash  uint64
	users int // guarded by the mutex of sources
}

func (s *source) scan(sql []byte, d lexer.Dialect) {
	s.text = append(s.text[:0], sql...)
	s.dialect = d
	s.statement.ScanFirst(s.text, d)
	s.command = s.statement.Command()
	if len(s.statement.Shape) == 0 {
		s.command.Verb = lexer.Inert
	}
}

// size estimates the memory that a source holds.
func (s *source) size() int { return 256 + len(s.text) + s.statement.Size() }

// sources indexes the sources that the named prepared statements of all sessions use.
type sources struct {
	mu     sync.Mutex
	byHash map[sourceKey]*source
}

type sourceKey struct {
	hash    uint64
	dialect lexer.Dialect
}

var seed = maphash.MakeSeed()

// share returns the shared source with the same SQL as s, registering s if there is none. The caller must release the
// result. share returns nil on a hash collision, or if s is new and does not fit the memory budget. A small, vital source
// may exceed the budget.
func (sh *Shared) share(s *source, vital bool) *source {
	shared := sh.addUser(s, maphash.Bytes(seed, s.text), vital)
	if shared != nil && !bytes.Equal(shared.text, s.text) {
		sh.release(shared)
		return nil
	}
	return shared
}

func (sh *Shared) addUser(s *source, hash uint64, vital bool) *source {
	all := &sh.sources
	all.mu.Lock()
	defer all.mu.Unlock()
	key := sourceKey{hash, s.dialect}
	if all.byHash[key] == nil {
		if !sh.Budget.HasRoomFor(s.size()) && (!vital || s.size() > reusable) {
			return nil
		}
		if all.byHash == nil {
			all.byHash = map[sourceKey]*source{}
		}
		sh.Budget.Add(s.size())
		s.hash = hash
		all.byHash[key] = s
	}
	all.byHash[key].users++
	return all.byHash[key]
}

func (sh *Shared) release(s *source) {
	all := &sh.sources
	all.mu.Lock()
	defer all.mu.Unlock()
	s.users--
	if s.users == 0 {
		sh.Budget.Add(-s.size())
		delete(all.byHash, sourceKey{s.hash, s.dialect})
	}
}
