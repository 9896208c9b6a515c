package onceward_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func TestPurgingAnEmptyScopeDeletesNobodyElsesRecords(t *testing.T) {
	s := openAt(t, tempPath(t), onceward.Options{})
	require.NoError(t, pair(s, "k"))
	_, err := s.Purge(t.Context(), onceward.Filter{Scope: ""})
	require.ErrorIs(t, err, onceward.ErrInvalid)
	_, err = s.Get(t.Context(), benchRequest("k").Scope, "k")
	require.NoError(t, err)
}
