package track

import (
	"pglockorder/policy"
	"pglockorder/policy/lock"
)

// A replay puts a statement's requests on the ledgers one by one, so that each can be compared with those before it.
// It leaves out those in another arm of the same IF, which cannot have run.
type replay struct {
	held     policy.Held
	requests []lock.Request
	marks    [2]lock.Mark // of the transaction and session ledgers, before any request was added
	added    int          // requests[:added] are on the ledgers, except those that context excludes
	context  *lock.BodySite
}

func newReplay(held policy.Held, requests []lock.Request) replay {
	return replay{held: held, requests: requests, marks: [2]lock.Mark{held.Transaction.Mark(), held.Session.Mark()}}
}

// addAll puts all the requests on the ledgers.
func (p *replay) addAll() { p.addBefore(len(p.requests)) }

// addBefore puts on the ledgers the requests that can precede request i, and takes off those that cannot.
func (p *replay) addBefore(i int) {
	var context *lock.BodySite
	if i < len(p.requests) {
		context = p.requests[i].Via
	}
	for j := 0; j < p.added && context != p.context; j++ {
		if via := p.requests[j].Via; via.Excludes(context) != via.Excludes(p.context) {
			p.held.Transaction.Rewind(p.marks[0])
			p.held.Session.Rewind(p.marks[1])
			p.added = 0
		}
	}
	p.context = context
	for ; p.added < i; p.added++ {
		if r := &p.requests[p.added]; !r.Via.Excludes(context) {
			ledgerFor(p.held, r).Add(r)
		}
	}
}
