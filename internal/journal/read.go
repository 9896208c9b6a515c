package journal

import (
	"cmp"
	"context"
	"errors"
	"os"
	"slices"

	"github.com/onceward/onceward/internal/storage"
)

// Get returns a row from the overlay, or else from the base.
func (j *Journal) Get(ctx context.Context, id storage.ID) (storage.Row, error) {
	j.mu.RLock()
	c, seen, closed := j.find(id), j.epoch, j.closed
	j.mu.RUnlock()
	if closed {
		return storage.Row{}, storage.ErrClosed
	}
	if c != nil {
		return c.Row, nil
	}
	row, err := j.base.Get(ctx, id)
	if errors.Is(err, storage.ErrDamaged) && j.movedSince(seen) {
		return j.Get(ctx, id) // the row may have been written since, and be half moved
	}
	return row, err
}

func (j *Journal) movedSince(seen uint64) bool {
	j.mu.RLock()
	defer j.mu.RUnlock()
	return j.epoch != seen
}

// view is the overlay as it was before a look at the base. It keeps its generations
// alive, so that a row which a checkpoint moves meanwhile is seen once.
type view struct {
	j *Journal
	overlay
	// lists has the candidates for a scan, among them changes that were since replaced.
	lists [][]dated
}

func (j *Journal) view(set storage.Set) view {
	j.mu.RLock()
	defer j.mu.RUnlock()
	v := view{j: j, overlay: j.overlay}
	for _, g := range j.generations() {
		switch set {
		case storage.AllRunning:
			running := make([]dated, 0, len(g.running))
			for _, c := range g.running {
				running = append(running, dated{c.Due, c})
			}
			v.lists = append(v.lists, running)
		case storage.UnknownByDue:
			v.lists = append(v.lists, g.unknown)
		case storage.SettledByDue:
			v.lists = append(v.lists, g.settled)
		case storage.RestByKey:
			v.lists = append(v.lists, g.unknown, g.settled)
		}
	}
	return v
}

// last returns the last change to a row that the view or the journal has, or nil.
func (v view) last(id storage.ID) *Change {
	v.j.mu.RLock()
	defer v.j.mu.RUnlock()
	return cmp.Or(v.j.find(id), v.find(id))
}

// hides reports whether what the base says of a row is out of date.
func (v view) hides(id storage.ID) bool { return v.last(id) != nil }

// keepsPlace reports whether c leaves its row where it was in a scan that goes by ID.
func (c *Change) keepsPlace(set storage.Set) bool {
	return set == storage.AllRunning && c.State == storage.Running || set == storage.RestByKey && c.State > storage.Running
}

// latest returns the row's last change if that keeps c's place in a scan, and otherwise nil.
func (v view) latest(c *Change, set storage.Set) *Change {
	if last := cmp.Or(v.last(c.ID), c); last == c || last.keepsPlace(set) {
		return last
	}
	return nil
}

// outrun reports whether a generation that the view never had may have come and gone.
func (v view) outrun() bool {
	v.j.mu.RLock()
	defer v.j.mu.RUnlock()
	return v.active != v.j.active && v.active != v.j.frozen
}

// scanBase returns a view, the rows of a page of the base that the overlay leaves as
// they are, and the page's last row unless the scan ends with it.
func (j *Journal) scanBase(ctx context.Context, q storage.Query) (v view, rows []storage.Row, end *storage.Row, err error) {
	// Damage may be a row that was caught half moved. Real damage is there every time.
	for range 8 {
		v = j.view(q.Set)
		page, err := j.base.Scan(ctx, q)
		if err != nil {
			return v, nil, nil, err
		}
		if end = nil; page.Next != nil {
			end = new(page.Rows[len(page.Rows)-1])
		}
		var changed []dated // perhaps since the view, whose lists would then miss them
		rows = slices.DeleteFunc(page.Rows, func(row storage.Row) bool {
			c := v.last(row.ID)
			if c != nil && c.keepsPlace(q.Set) {
				changed = append(changed, dated{c.Due, c})
			}
			return c != nil
		})
		v.lists = append(v.lists, changed)
		if !slices.ContainsFunc(rows, func(row storage.Row) bool { return row.Damage != nil }) || !v.outrun() {
			break
		}
	}
	return v, rows, end, nil
}

// Scan merges a page of the base with the part of the overlay that falls within it.
func (j *Journal) Scan(ctx context.Context, q storage.Query) (storage.Page, error) {
	var after *storage.Row
	if q.After != nil {
		after = &(&parser{rest: q.After}).change().Row
		q.After = j.base.After(q.Set, after)
	}
	v, rows, end, err := j.scanBase(ctx, q)
	if err != nil {
		return storage.Page{}, err
	}
	order := j.base.Order(q.Set)
	above, end := v.candidates(q, order, after, end)

	var page storage.Page
	bytes := 0
	for len(rows)+len(above) > 0 {
		var row *storage.Row
		// A damaged row has no sure place, so it is reported as soon as it is reached.
		if len(rows) > 0 && (len(above) == 0 || rows[0].Damage != nil || order(&rows[0], &above[0].Row) < 0) {
			if row, rows = &rows[0], rows[1:]; row.Damage == nil && end != nil && order(row, end) > 0 {
				break
			}
		} else {
			c := v.latest(above[0], q.Set)
			if above = above[1:]; c == nil {
				continue
			}
			row = &c.Row
		}
		page.Rows, bytes = append(page.Rows, *row), bytes+len(row.Data)
		if row.Damage == nil && (len(page.Rows) >= q.Limit || bytes >= storage.MaxPageBytes) {
			end = row
			break
		}
	}
	if end != nil {
		page.Next = appendChange(nil, &Change{Row: storage.Row{ID: end.ID, Due: end.Due, Revision: end.Revision}})
	}
	return page, nil
}

// candidates returns, in order, the changes past after and up to end. If there are
// more than a page of them, it brings end forward.
func (v view) candidates(q storage.Query, order func(a, b *storage.Row) int, after, end *storage.Row) ([]*Change, *storage.Row) {
	dueBy := storage.Never
	if q.Set == storage.UnknownByDue || q.Set == storage.SettledByDue {
		dueBy = cmp.Or(q.DueBy, dueBy)
	}
	limit := max(q.Limit, 1)
	var found []*Change
	trim := func() {
		slices.SortFunc(found, func(a, b *Change) int { return order(&a.Row, &b.Row) })
		found = slices.CompactFunc(found, func(a, b *Change) bool { return order(&a.Row, &b.Row) == 0 })
		if len(found) > limit {
			found, end = found[:limit], &found[limit-1].Row
		}
	}
	for _, list := range v.lists {
		for _, d := range list {
			if d.due > dueBy {
				continue
			}
			switch row := &d.change.Row; {
			case q.Set == storage.RestByKey && q.Scope != "" && row.Scope != q.Scope:
			case after != nil && order(row, after) <= 0, end != nil && order(row, end) > 0:
			default:
				if found = append(found, d.change); len(found)/2 > limit {
					trim()
				}
			}
		}
	}
	trim()
	return found, end
}

// Census counts the overlay, and the log's bytes on disk.
func (j *Journal) Census(ctx context.Context) (storage.Census, error) {
	v := j.view(storage.RestByKey)
	c, err := j.base.Census(ctx)
	if err != nil {
		return c, err
	}
	if info, err := os.Stat(j.opts.Path); err == nil {
		c.Bytes += info.Size()
	}
	c.UsedBytes += j.Pending()
	j.mu.RLock()
	c.Rows = j.head.Rows
	quiet := v.empty() && j.empty()
	j.mu.RUnlock()
	if quiet {
		return c, nil
	}
	if c.Backlog, err = j.base.Backlog(v.hides); err != nil {
		return c, err
	}
	now := j.Now()
	for _, list := range v.lists {
		for _, d := range list {
			if d.due <= now && c.Backlog < storage.MaxBacklog && v.latest(d.change, storage.SettledByDue) != nil {
				c.Backlog++
			}
		}
	}
	return c, nil
}
