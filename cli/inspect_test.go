package cli

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func TestSuggestedCommandsNeverShowAPassword(t *testing.T) {
	inspect, _, err := New(Options{}).Find([]string{"inspect"})
	require.NoError(t, err)
	for _, db := range []string{"postgres://me:hunter2@db/shop", "host=db password=hunter2"} {
		steps := fmt.Sprint((&app{db: db}).advice(inspect, &onceward.Record{Scope: "s", Key: "k", State: onceward.StateUnknown}))
		assert.Contains(t, steps, `--db="$ONCEWARD_DB"`)
		assert.NotContains(t, steps, "hunter2")
	}
}
