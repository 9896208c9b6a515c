package driver

import "context"

// Finder is a Driver that can search without reading the rows on the way.
type Finder interface {
	// ScopesWith looks for a key in some of the scopes that sort after a name. It returns, in
	// order, those that may have it, and the name to go on after, which is empty at the end.
	ScopesWith(ctx context.Context, key, after string) (scopes []string, next string, err error)
	// AfterID returns the Query.After with which RestByKey goes on after an ID.
	AfterID(ID) []byte
}

type bookmarkKey struct{}

// WithBookmark lets one goroutine's scan of RestByKey be stopped, and taken up later. [Rows]
// moves mark on to each row that it yields, and has a [Finder] begin after it.
func WithBookmark(ctx context.Context, mark *ID) context.Context {
	return context.WithValue(ctx, bookmarkKey{}, mark)
}

// resume sets q to begin at the context's bookmark, and returns that, or nil.
func resume(ctx context.Context, d Driver, q *Query) *ID {
	mark, _ := ctx.Value(bookmarkKey{}).(*ID)
	if mark == nil || q.Set != RestByKey {
		return nil
	}
	if finder, ok := d.(Finder); ok && mark.Valid() {
		q.After = finder.AfterID(*mark)
	}
	return mark
}
