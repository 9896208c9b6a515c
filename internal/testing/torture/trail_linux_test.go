package torture

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/filestore/wal"
)

// On a full disk a purge's batch is halved until it fits, down to one record in a commit.
func TestAPurgeGetsAFullStoreOutAndItsEntriesCountEveryRecord(t *testing.T) {
	inBothModes(t, func(t *testing.T, m mode) {
		if apart(t) == "" {
			return
		}
		useLimits(t, wal.DefaultLimits())
		ctx, v := t.Context(), limited(t, 2<<20)
		s := open(t, v.path(), m.options())
		ran := fillStore(t, s, "key", ifShort(1500, 300))
		v.fill()
		require.Error(t, s.Health(ctx))

		purged, err := s.Purge(ctx, onceward.Filter{Scope: "acme"})
		require.NoError(t, err)
		require.Equal(t, len(ran), purged.Deleted)
		require.NoError(t, s.Health(ctx))
		var entries, counted int
		for e, err := range s.Audit(ctx, onceward.AuditFilter{}) {
			require.NoError(t, err)
			entries, counted = entries+1, counted+e.Count
		}
		require.Equal(t, len(ran), counted)
		require.Less(t, entries, len(ran)/100, "the entries take the room that the purge has made")
	})
}
