package oncewatermill_test

// This test holds what the middleware stores to literals that are in users' records and at their
// providers. If it fails, mend the code, not the literal.

import (
	"encoding/hex"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func TestPinnedRecordOfAMessageAndWhatItProduced(t *testing.T) {
	const (
		fingerprint = "ecee99670f5474fb4b4e93a0ea729edd32f3f51fd8ab238813460919a13ac337"
		produced    = "9184a26964a9726563656970742d37a77375626a656374a0a668656164657281a5547261636591a3612c62a4626f6479c40200ff"
	)
	s := newShop(t)
	sub := s.startProducer(func(*message.Message) ([]*message.Message, error) {
		s.runs.Add(1)
		receipt := message.NewMessage("receipt-7", []byte{0, 255})
		receipt.Metadata.Set("Trace", "a,b")
		return []*message.Message{receipt}, nil
	})
	require.True(t, acked(t, sub.send("Order-7")))
	rec, err := s.store.Get(t.Context(), "shop/charge", "Order-7")
	require.NoError(t, err)
	assert.Equal(t, fingerprint, rec.Fingerprint.String())
	assert.Equal(t, "b586d1ec-43ee-8cd4-a40a-95cae5c6d637", rec.OperationID)
	assert.Equal(t, produced, hex.EncodeToString(rec.Response.Body))

	earlier := onceward.Request{Scope: "shop/charge", Key: "earlier", Kind: "charge"}
	require.NoError(t, earlier.Fingerprint.UnmarshalText([]byte(fingerprint)))
	body, err := hex.DecodeString(produced)
	require.NoError(t, err)
	claim, _, err := s.store.Reserve(t.Context(), earlier)
	require.NoError(t, err)
	require.NoError(t, claim.Complete(t.Context(), onceward.Response{Body: body}))
	require.True(t, acked(t, sub.send("earlier")))

	assert.EqualValues(t, 1, s.runs.Load())
	require.Len(t, s.out.messages(), 2)
	replayed := s.out.messages()[1]
	assert.Equal(t, "receipt-7", replayed.UUID)
	assert.Equal(t, message.Metadata{"Trace": "a,b"}, replayed.Metadata)
	assert.Equal(t, message.Payload{0, 255}, replayed.Payload)
}
