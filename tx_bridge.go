package onceward

import (
	"context"

	"github.com/onceward/onceward/internal/bridge"
)

func init() {
	bridge.Provide(bridge.Outbox[Store, Tx]{
		Postbox: func(s *Store) bridge.Postbox { return postbox{s} },
		Send:    (*Tx).send,
		IsFinal: func(err error) bool { return markOf(err, nil) == StateFailed },
	})
	bridge.Provide(bridge.Transactions[Store, Claim, Response]{
		Check: func(s *Store) error { return s.checkTx(context.Background()) },
		Progress: func(c *Claim) bridge.Progress[Response] {
			c.mu.Lock()
			defer c.mu.Unlock()
			return bridge.Progress[Response]{NoReturn: c.noReturn, Committed: c.committed, Uncommitted: c.uncommitted, RolledBack: c.rolledBack}
		},
	})
}
