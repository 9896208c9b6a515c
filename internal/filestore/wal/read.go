package wal

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/layout"
)

// Get returns a row from the overlay, or else from the file.
func (j *Journal) Get(ctx context.Context, id driver.ID) (driver.Row, error) {
	j.mu.RLock()
	c, seen, failure := j.find(id), j.epoch, j.failure
	j.mu.RUnlock()
	if errors.Is(failure, driver.ErrClosed) {
		return driver.Row{}, failure
	}
	if c != nil {
		return c.Row, nil
	}
	row, err := j.file.Get(ctx, id)
	if errors.Is(err, driver.ErrDamaged) && j.movedSince(seen) {
		return j.Get(ctx, id) // the row may have been written since, and be half moved
	}
	return row, err
}

// Find returns the last change to a row that is in the overlay, or nil.
func (j *Journal) Find(id driver.ID) *layout.Change {
	j.mu.RLock()
	defer j.mu.RUnlock()
	return j.find(id)
}

// AwaitCheckpoint waits for the checkpoint that is under way, if there is one. Whatever it had
// moved into the file by the time of the call has then left the overlay.
func (j *Journal) AwaitCheckpoint(ctx context.Context) error {
	err := j.applying.Lock(ctx)
	if err == nil {
		j.applying.Unlock()
	}
	return err
}

func (j *Journal) movedSince(seen uint64) bool {
	j.mu.RLock()
	defer j.mu.RUnlock()
	return j.epoch != seen
}

// view is the overlay as it was before a look at the file. It keeps its generations
// alive, so that a row which a checkpoint moves meanwhile is seen once.
type view struct {
	j *Journal
	overlay
	// lists has the candidates for a scan, among them changes that were since replaced.
	lists [][]dated
	// idle means that the overlay was empty.
	idle bool
}

func (j *Journal) view(set driver.Set) view {
	j.mu.RLock()
	defer j.mu.RUnlock()
	v := view{j: j, overlay: j.overlay, idle: j.empty()}
	for _, g := range j.generations() {
		switch set {
		case driver.AllRunning:
			running := make([]dated, 0, len(g.running))
			for _, c := range g.running {
				running = append(running, dated{c.Due, c})
			}
			v.lists = append(v.lists, running)
		case driver.UnknownByDue:
			v.lists = append(v.lists, g.unknown)
		case driver.SettledByDue:
			v.lists = append(v.lists, g.settled)
		case driver.RestByKey:
			v.lists = append(v.lists, g.unknown, g.settled)
		}
	}
	return v
}

// last returns the last change to a row that the view or the journal has, or nil.
func (v view) last(id driver.ID) *layout.Change {
	v.j.mu.RLock()
	defer v.j.mu.RUnlock()
	return cmp.Or(v.j.find(id), v.find(id))
}

// hides reports whether what the file says of a row is out of date.
func (v view) hides(id driver.ID) bool { return v.last(id) != nil }

// keepsPlace reports whether c leaves its row where it was in a scan that goes by ID.
func keepsPlace(c *layout.Change, set driver.Set) bool {
	return set == driver.AllRunning && c.State == driver.Running || set == driver.RestByKey && c.State > driver.Running
}

// latest returns the row's last change if that keeps c's place in a scan, and otherwise nil.
func (v view) latest(c *layout.Change, set driver.Set) *layout.Change {
	if last := cmp.Or(v.last(c.ID), c); last == c || keepsPlace(last, set) {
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

// scanFile returns a view, the rows of a page of the file that the overlay leaves as
// they are, and the page's last row unless the scan ends with it.
func (j *Journal) scanFile(ctx context.Context, q driver.Query) (v view, rows []driver.Row, end *driver.Row, err error) {
	// Damage may be a row that was caught half moved. Real damage is there every time.
	for range 8 {
		v = j.view(q.Set)
		page, err := j.file.Scan(ctx, q)
		if err != nil {
			return v, nil, nil, err
		}
		end = nil
		if page.Next != nil {
			end = new(page.Rows[len(page.Rows)-1])
		}
		var changed []dated // perhaps since the view, whose lists would then miss them
		rows = slices.DeleteFunc(page.Rows, func(row driver.Row) bool {
			c := v.last(row.ID)
			if c != nil && keepsPlace(c, q.Set) {
				changed = append(changed, dated{c.Due, c})
			}
			return c != nil
		})
		v.lists = append(v.lists, changed)
		if !slices.ContainsFunc(rows, func(row driver.Row) bool { return row.Damage != nil }) || !v.outrun() {
			break
		}
	}
	return v, rows, end, nil
}

// Scan merges a page of the file with the part of the overlay that falls within it.
func (j *Journal) Scan(ctx context.Context, q driver.Query) (driver.Page, error) {
	var after *driver.Row
	if q.After != nil {
		after = &(&parser{rest: q.After}).change().Row
	} else if q.DueFrom != 0 {
		after = &driver.Row{Due: q.DueFrom}
	}
	if after != nil {
		q.After = layout.After(q.Set, after)
	}
	v, rows, end, err := j.scanFile(ctx, q)
	if err != nil {
		return driver.Page{}, err
	}
	order := layout.Order(q.Set)
	above, end := v.candidates(q, order, after, end)

	var page driver.Page
	bytes := 0
	for len(rows)+len(above) > 0 {
		var row *driver.Row
		// A damaged row has no sure place, so it is reported as soon as it is reached.
		if len(rows) > 0 && (len(above) == 0 || rows[0].Damage != nil || order(&rows[0], &above[0].Row) < 0) {
			row, rows = &rows[0], rows[1:]
			if row.Damage == nil && end != nil && order(row, end) > 0 {
				break
			}
		} else {
			c := v.latest(above[0], q.Set)
			above = above[1:]
			if c == nil {
				continue
			}
			row = &c.Row
		}
		page.Rows, bytes = append(page.Rows, *row), bytes+len(row.Data)
		if row.Damage == nil && (len(page.Rows) >= q.Limit || bytes >= driver.MaxPageBytes) {
			end = row
			break
		}
	}
	if end != nil {
		page.Next = appendChange(nil, &layout.Change{Row: driver.Row{ID: end.ID, Due: end.Due, Revision: end.Revision}})
	}
	return page, nil
}

// candidates returns, in order, the changes past after and up to end. If there are
// more than a page of them, it brings end forward.
func (v view) candidates(q driver.Query, order func(a, b *driver.Row) int, after, end *driver.Row) ([]*layout.Change, *driver.Row) {
	dueBy := driver.Never
	if q.Set == driver.UnknownByDue || q.Set == driver.SettledByDue {
		dueBy = cmp.Or(q.DueBy, dueBy)
	}
	limit := max(q.Limit, 1)
	var found []*layout.Change
	trim := func() {
		slices.SortFunc(found, func(a, b *layout.Change) int { return order(&a.Row, &b.Row) })
		found = slices.CompactFunc(found, func(a, b *layout.Change) bool { return order(&a.Row, &b.Row) == 0 })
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
			case q.Set == driver.RestByKey && q.Scope != "" && row.Scope != q.Scope:
			case after != nil && order(row, after) <= 0, end != nil && order(row, end) > 0:
			default:
				found = append(found, d.change)
				if len(found)/2 > limit {
					trim()
				}
			}
		}
	}
	trim()
	return found, end
}

// Backlog counts the rows that are due, in the overlay and in the file.
func (j *Journal) Backlog(now driver.Time) (int64, error) {
	v := j.view(driver.RestByKey)
	if v.idle {
		return j.file.Backlog(now, nil)
	}
	n, err := j.file.Backlog(now, v.hides)
	for _, list := range v.lists {
		for _, d := range list {
			if d.due <= now && n < driver.MaxBacklog && v.latest(d.change, driver.SettledByDue) != nil {
				n++
			}
		}
	}
	return n, err
}
