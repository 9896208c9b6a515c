package main

import (
	"context"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/contrib/oncenats/internal/natstest"
)

func TestThePaymentIsChargedAndTheGarbledMessageIsADeadLetter(t *testing.T) {
	server := natstest.Start(t)
	js, db := server.Connect(), filepath.Join(t.TempDir(), "once.db")
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	done := make(chan error, 1)
	go func() { done <- run(ctx, server.URL, db) }()
	require.Eventually(t, func() bool {
		consumer, err := js.Consumer(ctx, "PAYMENTS", "charge")
		return err == nil && consumer.CachedInfo().AckFloor.Stream == 2
	}, time.Minute, 20*time.Millisecond)
	stop()
	require.NoError(t, <-done)

	dead, err := js.Stream(t.Context(), "DEAD")
	require.NoError(t, err)
	assert.EqualValues(t, 1, dead.CachedInfo().State.Msgs)
	store, err := onceward.Open(db, onceward.Options{})
	require.NoError(t, err)
	defer store.Close()
	rec, err := store.Get(t.Context(), "shop/charge", "order-7")
	require.NoError(t, err)
	assert.Equal(t, onceward.StateCompleted, rec.State)
}
