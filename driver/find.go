package driver

import (
	"context"
	"errors"
	"time"
)

// Finder is a Driver that can search without reading the rows on the way.
type Finder interface {
	// ScopesWith looks for a key in some of the scopes that sort after a name. It returns, in
	// order, those that may have it, and the name to go on after, which is empty at the end.
	ScopesWith(ctx context.Context, key, after string) (scopes []string, next string, err error)
	// AfterID returns the Query.After with which RestByKey goes on after an ID.
	AfterID(ID) []byte
}

// Bookmark lets one goroutine's scan of RestByKey be done in parts.
type Bookmark struct {
	// At is the last row that [Rows] has yielded. A [Finder] begins after it.
	At ID
	// Until is when the part is over. Rows then finishes its page, and ends with [ErrPaused].
	Until time.Time
}

// ErrPaused ends a part of a scan that is not the last.
var ErrPaused = errors.New("the scan has used up its time")

type bookmarkKey struct{}

// WithBookmark has [Rows] follow a bookmark.
func WithBookmark(ctx context.Context, mark *Bookmark) context.Context {
	return context.WithValue(ctx, bookmarkKey{}, mark)
}

// resume sets q to begin at the context's bookmark, and returns that, or nil.
func resume(ctx context.Context, d Driver, q *Query) *Bookmark {
	mark, _ := ctx.Value(bookmarkKey{}).(*Bookmark)
	if mark == nil || q.Set != RestByKey {
		return nil
	}
	if finder, ok := d.(Finder); ok && mark.At.Valid() {
		q.After = finder.AfterID(mark.At)
	}
	return mark
}

// advance moves the bookmark to a row, and reports whether that is further on.
func (b *Bookmark) advance(row *Row) bool {
	if b == nil || row.Damage != nil || row.Compare(b.At) <= 0 {
		return false
	}
	b.At = row.ID
	return true
}
