package outbox_test

import (
	"context"
	"log/slog"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/outboxtest"
	"github.com/onceward/onceward/outbox"
)

func TestBehaviour(t *testing.T) {
	outboxtest.Run(t, func(t *testing.T) outboxtest.Env {
		path := filepath.Join(t.TempDir(), "once.db")
		return outboxtest.Env{
			Open: func() *onceward.Store {
				s, err := onceward.Open(path, onceward.Options{Logger: slog.New(slog.DiscardHandler)})
				require.NoError(t, err)
				return s
			},
			Transact: func(s *onceward.Store, fn func(outboxtest.Send) error) error {
				return s.Update(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
					return fn(func(m outbox.Message) (string, error) { return outbox.Send(tx, m) })
				})
			},
		}
	})
}
