package layout

import (
	"bytes"
	"cmp"
	"fmt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/packed"
)

// pager collects one page of a scan of a Table, copying each row out. A page
// ends only on a key that is sound: a damaged one could send the scan backwards.
type pager struct {
	driver.Page
	limit, bytes int
}

// full reports whether the page is complete.
func (p *pager) full() bool { return len(p.Rows) >= p.limit || p.bytes >= driver.MaxPageBytes }

func (p *pager) add(id driver.ID, row driver.Row, damage error) {
	if damage != nil {
		row = driver.Row{ID: id, Damage: damage}
	}
	row.Data = bytes.Clone(row.Data)
	p.bytes += len(row.Data)
	p.Rows = append(p.Rows, row)
}

// gap reports a broken link in a walk.
func (p *pager) gap(where string) {
	p.add(driver.ID{}, driver.Row{}, driver.Damaged(driver.ID{}, "the index of "+where+" is broken, so records may be hidden"))
}

// afterID returns where a scan by key goes on from a row.
func afterID(id driver.ID) []byte {
	return AppendID(nil, driver.ID{Scope: id.Scope, Key: id.Key + "\x00"})
}

// successor returns the first key after key.
func successor(key []byte) []byte { return append(bytes.Clone(key), 0) }

// Scan returns one page of a scan.
func (t *Table) Scan(q driver.Query) driver.Page {
	p := &pager{limit: q.Limit}
	switch q.Set {
	case driver.AllRunning:
		t.scanRunning(q, p)
	case driver.UnknownByDue:
		t.scanByDue(driver.Unknown, q, p)
	case driver.SettledByDue:
		t.scanByDue(driver.Completed, q, p)
	case driver.RestByKey:
		t.scanByKey(q, p)
	}
	return p.Page
}

func (t *Table) scanRunning(q driver.Query, p *pager) {
	for e := range t.chain(RunningBucket).From(q.After) {
		if e.Gap {
			p.gap("running records")
		}
		if e.Key == nil {
			return
		}
		id, _, _ := CutID(e.Key)
		t.collect(p, id, e.Payload, runningAt)
		if p.full() && !e.Gap {
			p.Next = successor(e.Key)
			return
		}
	}
}

func (t *Table) collect(p *pager, id driver.ID, payload []byte, parse func([]byte) (location, error)) {
	at, err := parse(payload)
	if err != nil {
		p.add(id, driver.Row{}, damageOf(id, err))
		return
	}
	row, err := t.read(id, at)
	p.add(id, row, err)
}

func (t *Table) scanByDue(state driver.State, q driver.Query, p *pager) {
	cur := t.byDue(state).Cursor()
	for slot, value := cur.Seek(q.After); slot != nil; slot, value = cur.Next() {
		// The due time is believed only once the row has passed its checksum:
		// a damaged one must not end the sweep.
		row, ok := UnpackRow(slot, value)
		if !ok {
			p.add(row.ID, row, driver.Damaged(row.ID, "the record fails its checksum"))
			continue
		}
		if q.DueBy != 0 && row.Due > q.DueBy {
			return
		}
		if t.expiry().Covers(&row) {
			continue
		}
		p.add(row.ID, row, nil)
		if p.full() {
			p.Next = successor(slot)
			return
		}
	}
}

// scanByKey merges the pending index into the scopes' buckets.
func (t *Table) scanByKey(q driver.Query, p *pager) {
	from, _, _ := CutID(q.After)
	from.Scope = cmp.Or(q.Scope, from.Scope)
	pending := &indexScan{table: t, what: "the latest keys", next: appendPendingKey(nil, from), idOf: ParsePendingKey}
	pending.open(t.pending())
	if q.Scope != "" {
		if t.scanScope(from, pending, p) {
			pending.upTo(&driver.ID{Scope: q.Scope + "\x00"}, p)
		}
		return
	}
	for e := range t.chain(NamesBucket).From([]byte(from.Scope)) {
		if e.Gap {
			p.gap("scopes")
		}
		if e.Key == nil {
			pending.upTo(nil, p)
			return
		}
		if string(e.Key) != from.Scope {
			from = driver.ID{Scope: string(e.Key)}
		}
		if !t.scanScope(from, pending, p) {
			return
		}
	}
}

// scanScope reports whether the page has room for more.
func (t *Table) scanScope(from driver.ID, pending *indexScan, p *pager) bool {
	scope := &indexScan{table: t, what: fmt.Sprintf("scope %q", from.Scope), next: append([]byte{}, from.Key...)}
	scope.idOf = func(key []byte) driver.ID {
		return driver.ID{Scope: from.Scope, Key: string(key[:min(len(key), driver.MaxKeyBytes)])}
	}
	scope.open(t.scope(from.Scope))
	for {
		id, more := scope.peek(p)
		if !more {
			return true
		}
		if !scope.doubtful && !pending.upTo(&id, p) || !scope.take(id, p) {
			return false
		}
	}
}

// indexScan walks one part of the index.
type indexScan struct {
	table *Table
	index *packed.Map
	idOf  func(key []byte) driver.ID
	what  string
	// next is where the entries after these start, and nil if there are none.
	entries []packed.Entry
	next    []byte
	// broken means that damage is yet to be reported. doubtful means that it lies before these entries.
	broken, doubtful bool
}

func (s *indexScan) open(index *packed.Map, err error) {
	s.index, s.broken = index, err != nil
	if index == nil {
		s.next = nil
	}
}

// peek returns the next row's ID, and reports the damage on the way to it.
func (s *indexScan) peek(p *pager) (id driver.ID, more bool) {
	for {
		if s.broken {
			s.broken = false
			p.gap(s.what)
		}
		if len(s.entries) > 0 {
			return s.idOf(s.entries[0].Key), true
		}
		if s.next == nil {
			return id, false
		}
		var err error
		s.entries, s.next, err = s.index.From(s.next)
		s.broken, s.doubtful = err != nil, err != nil
	}
}

// take adds the row that peek has named, and reports whether the page has room for more.
func (s *indexScan) take(id driver.ID, p *pager) bool {
	s.table.collect(p, id, s.entries[0].Value, pointedAt)
	s.entries = s.entries[1:]
	if p.full() && !s.doubtful {
		p.Next = afterID(id)
	}
	return p.Next == nil
}

// upTo takes the rows before end, or all if that is nil, and reports whether the page has room for more.
func (s *indexScan) upTo(end *driver.ID, p *pager) bool {
	for {
		// What lies past the end is not read, so that its damage is not reported yet.
		if end != nil && len(s.entries) == 0 && s.next != nil && s.idOf(s.next).Compare(*end) >= 0 {
			return true
		}
		id, more := s.peek(p)
		if !more || end != nil && id.Compare(*end) >= 0 {
			return true
		}
		if !s.take(id, p) {
			return false
		}
	}
}

// Order returns how a scan of the set compares rows.
func Order(set driver.Set) func(a, b *driver.Row) int {
	switch set {
	case driver.AllRunning:
		return func(a, b *driver.Row) int {
			var x, y [128]byte
			return bytes.Compare(AppendID(x[:0], a.ID), AppendID(y[:0], b.ID))
		}
	case driver.RestByKey:
		return func(a, b *driver.Row) int { return a.Compare(b.ID) }
	}
	return func(a, b *driver.Row) int {
		return cmp.Or(cmp.Compare(uint64(a.Due), uint64(b.Due)), cmp.Compare(a.Revision, b.Revision))
	}
}

// After returns the Query.After with which Scan goes on from a row.
func After(set driver.Set, row *driver.Row) []byte {
	switch set {
	case driver.AllRunning:
		return successor(AppendID(nil, row.ID))
	case driver.RestByKey:
		return afterID(row.ID)
	}
	return successor(AppendSlot(nil, row.Due, row.Revision))
}

// Backlog counts the rows that are due, apart from those that hidden picks. With a nil
// hidden it does not read them.
func (t *Table) Backlog(now driver.Time, hidden func(driver.ID) bool) (n int64) {
	end := AppendSlot(nil, now.Add(1), 0)
	for _, state := range []driver.State{driver.Completed, driver.Unknown} {
		cur := t.byDue(state).Cursor()
		for slot, value := cur.First(); slot != nil && bytes.Compare(slot, end) < 0 && n < driver.MaxBacklog; slot, value = cur.Next() {
			if hidden != nil {
				if row, _ := UnpackRow(slot, value); hidden(row.ID) {
					continue
				}
			}
			n++
		}
	}
	return n
}
