package onceward

import (
	"bytes"
	"cmp"
	"fmt"

	"github.com/onceward/onceward/internal/storage"
	"github.com/onceward/onceward/internal/tray"
)

// pager collects one page of a scan of a table, copying each row out. A page
// ends only on a key that is sound: a damaged one could send the scan backwards.
type pager struct {
	storage.Page
	limit, bytes int
}

// full reports whether the page is complete.
func (p *pager) full() bool { return len(p.Rows) >= p.limit || p.bytes >= storage.MaxPageBytes }

func (p *pager) add(id storage.ID, row storage.Row, damage error) {
	if damage != nil {
		row = storage.Row{ID: id, Damage: damage}
	}
	row.Data = bytes.Clone(row.Data)
	p.bytes += len(row.Data)
	p.Rows = append(p.Rows, row)
}

// gap reports a broken link in a walk.
func (p *pager) gap(where string) {
	p.add(storage.ID{}, storage.Row{}, storage.Damaged(storage.ID{}, "the index of "+where+" is broken, so records may be hidden"))
}

// afterID returns where a scan by key goes on from a row.
func afterID(id storage.ID) []byte {
	return appendID(nil, storage.ID{Scope: id.Scope, Key: id.Key + "\x00"})
}

// successor returns the first key after key.
func successor(key []byte) []byte { return append(bytes.Clone(key), 0) }

func (t *table) scan(q storage.Query) storage.Page {
	p := &pager{limit: q.Limit}
	switch q.Set {
	case storage.AllRunning:
		t.scanRunning(q, p)
	case storage.UnknownByDue:
		t.scanByDue(storage.Unknown, q, p)
	case storage.SettledByDue:
		t.scanByDue(storage.Completed, q, p)
	case storage.RestByKey:
		t.scanByKey(q, p)
	}
	return p.Page
}

func (t *table) scanRunning(q storage.Query, p *pager) {
	for e := range t.chain(runningBucket).From(q.After) {
		if e.Gap {
			p.gap("running records")
		}
		if e.Key == nil {
			return
		}
		id, _, _ := cutID(e.Key)
		t.collect(p, id, e.Payload, runningAt)
		if p.full() && !e.Gap {
			p.Next = successor(e.Key)
			return
		}
	}
}

func (t *table) collect(p *pager, id storage.ID, payload []byte, parse func([]byte) (location, error)) {
	at, err := parse(payload)
	if err != nil {
		p.add(id, storage.Row{}, damageOf(id, err))
		return
	}
	row, err := t.read(id, at)
	p.add(id, row, err)
}

func (t *table) scanByDue(state storage.State, q storage.Query, p *pager) {
	cur := t.byDue(state).Cursor()
	for slot, value := cur.Seek(q.After); slot != nil; slot, value = cur.Next() {
		// The due time is believed only once the row has passed its checksum:
		// a damaged one must not end the sweep.
		row, ok := unpackRow(slot, value)
		if !ok {
			p.add(row.ID, row, storage.Damaged(row.ID, "the record fails its checksum"))
			continue
		}
		if q.DueBy != 0 && row.Due > q.DueBy {
			return
		}
		if p.add(row.ID, row, nil); p.full() {
			p.Next = successor(slot)
			return
		}
	}
}

func (t *table) scanByKey(q storage.Query, p *pager) {
	from, _, _ := cutID(q.After)
	from.Scope = cmp.Or(q.Scope, from.Scope)
	unfiled := &trayScan{table: t, next: appendName(nil, from)}
	if q.Scope != "" {
		if t.scanScope(from, unfiled, p); p.Next == nil {
			unfiled.upTo(appendName(nil, storage.ID{Scope: q.Scope + "\x00"}), p)
		}
		return
	}
	for e := range t.chain(namesBucket).From([]byte(from.Scope)) {
		if e.Gap {
			p.gap("scopes")
		}
		if e.Key == nil {
			unfiled.upTo(nil, p)
			return
		}
		if string(e.Key) != from.Scope {
			from = storage.ID{Scope: string(e.Key)}
		}
		if t.scanScope(from, unfiled, p); p.Next != nil {
			return
		}
	}
}

func (t *table) scanScope(from storage.ID, unfiled *trayScan, p *pager) {
	scope, found, err := t.scope(from.Scope)
	if err != nil {
		p.gap(fmt.Sprintf("scope %q", from.Scope))
	}
	if !found {
		return
	}
	for e := range scope.From([]byte(from.Key)) {
		if e.Gap {
			p.gap(fmt.Sprintf("scope %q", from.Scope))
		}
		if e.Key == nil {
			return
		}
		id := storage.ID{Scope: from.Scope, Key: string(e.Key[:min(len(e.Key), MaxKeyBytes)])}
		if !e.Gap && !unfiled.upTo(t.trayKey(id), p) {
			return
		}
		t.collect(p, id, e.Payload, pointedAt)
		if p.full() && !e.Gap {
			p.Next = afterID(id)
			return
		}
	}
}

// trayScan merges the tray into a scan by key.
type trayScan struct {
	*table
	// next is where the entries after these start, and nil if there are none.
	entries []tray.Entry
	next    []byte
}

// upTo adds the rows whose names come before end, or all if that is nil, and reports whether the page has room for more.
func (s *trayScan) upTo(end []byte, p *pager) bool {
	within := func(name []byte) bool { return end == nil || bytes.Compare(name, end) < 0 }
	for {
		for ; len(s.entries) > 0 && within(s.entries[0].Key); s.entries = s.entries[1:] {
			id := parseName(s.entries[0].Key)
			if s.collect(p, id, s.entries[0].Value, pointedAt); p.full() {
				p.Next = afterID(id)
				return false
			}
		}
		if len(s.entries) > 0 || s.next == nil || !within(s.next) {
			return true
		}
		tr, err := s.tray()
		from := s.next
		if s.next = nil; tr != nil {
			s.entries, s.next, err = tr.From(from)
		}
		if err != nil {
			p.gap("the latest keys")
		}
	}
}

// backlog counts the rows that are due, without reading them.
func (t *table) backlog(now storage.Time) (n int64) {
	end := appendSlot(nil, now.Add(1), 0)
	for _, state := range []storage.State{storage.Completed, storage.Unknown} {
		cur := t.byDue(state).Cursor()
		for slot, _ := cur.First(); slot != nil && bytes.Compare(slot, end) < 0 && n < storage.MaxBacklog; slot, _ = cur.Next() {
			n++
		}
	}
	return n
}
