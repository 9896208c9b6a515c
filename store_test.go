package onceward_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore"
	"github.com/onceward/onceward/internal/rig"
	"github.com/onceward/onceward/internal/testing/storetest"
	"github.com/onceward/onceward/oncekey"
	"github.com/onceward/onceward/oncetest"
)

func TestBehaviour(t *testing.T) {
	for name, journal := range map[string]bool{"file": false, "journal": true} {
		t.Run(name, func(t *testing.T) {
			storetest.Run(t, func(t *testing.T, opts onceward.Options) storetest.Env {
				opts.SingleFile = !journal
				return oncetest.New(t, opts)
			})
		})
	}
}

func TestBehaviourWithKeys(t *testing.T) {
	storetest.Run(t, func(t *testing.T, opts onceward.Options) storetest.Env {
		opts.Keys = oncekey.Static(oncekey.Generate())
		return oncetest.New(t, opts)
	})
}

// contended is a driver on which every write loses a race.
type contended struct{ *rig.File }

func (contended) Swap(_ context.Context, swaps ...*driver.Swap) {
	driver.Fail(swaps, driver.ErrConflict)
}

func TestAReservationThatKeepsMeetingConflictsGivesUp(t *testing.T) {
	s, _, err := rig.Open(tempPath(t), quietly(onceward.Options{}), filestore.Options{},
		func(b *rig.File) driver.Driver { return contended{b} })
	require.NoError(t, err)
	defer s.Close()
	_, _, err = s.Reserve(t.Context(), benchRequest("k"))
	require.ErrorIs(t, err, onceward.ErrUnavailable)
	require.ErrorIs(t, err, onceward.ErrBusy)
}
