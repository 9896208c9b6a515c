package onceward

import (
	"context"
	"sync"
	"time"

	"github.com/onceward/onceward/internal/storage"
)

const (
	// repeatAfter is how long a standing fault goes before it is logged again.
	repeatAfter = 10 * time.Minute
	// maxLogged bounds the different faults logged in that time.
	maxLogged = 256
)

// logged keeps a fault that every tick or request meets from flooding the log.
type logged struct {
	mu    sync.Mutex
	until storage.Time
	texts map[string]struct{}
}

func (l *logged) first(text string, now storage.Time) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if now >= l.until {
		l.until, l.texts = now.Add(repeatAfter), map[string]struct{}{}
	}
	if _, seen := l.texts[text]; seen || len(l.texts) >= maxLogged {
		return false
	}
	l.texts[text] = struct{}{}
	return true
}

// attrs names a record in a log line, followed by more names and values. Users'
// text goes only into values, which slog quotes. Responses and notes are never logged.
func (r *record) attrs(more ...string) []any {
	attrs := []any{"scope", r.id.Scope, "key", r.id.Key, "kind", r.kind, "operation_id", r.operationID}
	for _, m := range more {
		attrs = append(attrs, m)
	}
	return attrs
}

func (s *Store) reportDamage(err error) {
	s.meter.damaged.Add(1)
	if s.logged.first(err.Error(), s.backend.Now()) {
		s.opts.Logger.Error("onceward: damage found", "error", err.Error())
	}
}

func (s *Store) discrepancy(rec *record, what string) {
	s.meter.discrepancies.Add(1)
	s.opts.Logger.Error("onceward: discrepancy; check the effect by its operation ID", rec.attrs("what", what)...)
}

// choreFailed reports a background pass that will be tried again.
func (s *Store) choreFailed(ctx context.Context, chore string, err error) {
	if ctx.Err() == nil && s.logged.first(chore+err.Error(), s.backend.Now()) {
		s.opts.Logger.Error("onceward: background work failed", "work", chore, "error", err.Error())
	}
}
