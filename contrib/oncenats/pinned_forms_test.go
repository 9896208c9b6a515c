package oncenats_test

// This test holds the scopes, keys and fingerprints of messages to literals that are in users'
// records. If it fails, mend the code, not the literal.

import (
	"strconv"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPinnedPlacesOfRecords(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	for _, id := range []string{"skipped", "Order-7", ""} {
		_, err := s.js.Publish(t.Context(), "orders", []byte("seven"), jetstream.WithMsgID(id))
		require.NoError(t, err)
	}
	// With one message skipped, the consumer's sequence differs from the stream's.
	consumer := s.consumer(jetstream.ConsumerConfig{DeliverPolicy: jetstream.DeliverByStartSequencePolicy, OptStartSeq: 2})
	s.consume(consumer, 1, s.record)
	s.await(consumer, drained)

	stream, err := s.js.Stream(t.Context(), "ORDERS")
	require.NoError(t, err)
	withoutID, err := stream.GetMsg(t.Context(), 3)
	require.NoError(t, err)
	for _, key := range []string{"Order-7", "ORDERS:3:" + strconv.FormatInt(withoutID.Time.UnixNano(), 10)} {
		rec, err := s.store.Get(t.Context(), "shop/charge", key)
		require.NoError(t, err, key)
		assert.Equal(t, "e47731cc7a6ef90fc35ab3e787f0738621d0920247b0cea804657a5c6a8a8b2d", rec.Fingerprint.String(), key)
	}
	_, err = s.store.Get(t.Context(), "shop/charge/subscriptions", "ORDERS")
	assert.NoError(t, err, "the record of the stream's first consumer")
}
