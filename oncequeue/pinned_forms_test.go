package oncequeue_test

// These tests hold what a guard stores and derives to literals that are in users' records and at
// their providers. If one fails, mend the code, not the literal.

import (
	"context"
	"encoding/hex"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncequeue"
)

func fromHex(t *testing.T, digits string) []byte {
	data, err := hex.DecodeString(digits)
	require.NoError(t, err)
	return data
}

// plant stores a completed record, as an earlier release would have left it.
func (s *shop) plant(req onceward.Request, body []byte) {
	claim, _, err := s.Store().Reserve(s.t.Context(), req)
	require.NoError(s.t, err)
	require.NoError(s.t, claim.Complete(s.t.Context(), onceward.Response{Body: body}))
}

func TestPinnedIdentityOfAMessageInJSON(t *testing.T) {
	s := newShop(t, onceward.Options{})
	s.opts.Scope = "shop/eu"
	d := order(`{"order": 7, "cents": 1.20e3}`)
	d.ID = "Order 7/a"
	s.expect(onceward.Acknowledge, d)

	rec, err := s.Store().Get(t.Context(), "shop%2Feu/charge", "Order 7/a")
	require.NoError(t, err)
	assert.Equal(t, "charge", rec.Kind)
	assert.Equal(t, "4a988ea14b9a5e705110665905c5ca1dc5d550fe48506d1c8c5c0cf6cd21fa33", rec.Fingerprint.String())
	assert.Equal(t, "ee8b1108-601d-854c-b35e-416591b092c8", rec.OperationID)
}

func TestPinnedFormOfProducedMessages(t *testing.T) {
	const stored = "9284a26964a9726563656970742d37a77375626a656374a87265636569707473a668656164657281a5547261636592a161a1ffa4626f6479c40200ff84a26964d92465393563393735642d373839392d383663372d623234302d613664346261336431323863a77375626a656374a46d61696ca6686561646572c0a4626f6479c0"
	request := onceward.Request{Scope: "shop/charge", Key: "order-7", Kind: "charge"}
	require.NoError(t, request.Fingerprint.UnmarshalText([]byte("e47731cc7a6ef90fc35ab3e787f0738621d0920247b0cea804657a5c6a8a8b2d")))
	receipt := oncequeue.Message{ID: "receipt-7", Subject: "receipts", Header: map[string][]string{"Trace": {"a", "\xff"}}, Body: []byte{0, 255}}

	for name, c := range map[string]struct {
		returned, published []oncequeue.Message
		stored              string
	}{
		"none": {stored: "5b5d"},
		"one with an ID and one without": {
			returned:  []oncequeue.Message{receipt, {Subject: "mail"}},
			published: []oncequeue.Message{receipt, {ID: "e95c975d-7899-86c7-b240-a6d4ba3d128c", Subject: "mail"}},
			stored:    stored,
		},
	} {
		produce := func(context.Context, *onceward.Claim, *oncequeue.Message) ([]oncequeue.Message, error) {
			return c.returned, nil
		}
		t.Run(name+" written", func(t *testing.T) {
			s := newShop(t, onceward.Options{})
			assert.Equal(t, c.published, s.guard().Produce(t.Context(), order("seven"), produce).Produced)
			assert.Equal(t, c.stored, hex.EncodeToString(s.record().Response.Body))
		})
		t.Run(name+" read", func(t *testing.T) {
			s := newShop(t, onceward.Options{})
			s.plant(request, fromHex(t, c.stored))
			out := s.guard().Produce(t.Context(), order("seven"), nil)
			assert.Equal(t, oncequeue.Outcome{Action: onceward.Acknowledge, Produced: c.published}, out)
		})
	}
}

// TestWhatIsStoredDoesNotDrift sees that KeepHeld writes this input.
func TestPinnedFormOfAKeptMessageAndItsDeadLetterNote(t *testing.T) {
	s := newShop(t, onceward.Options{})
	input := fromHex(t, "83a76d65737361676584a26964a76f726465722d37a77375626a656374a66f7264657273a668656164657281a5547261636592"+
		"a161a1ffa4626f6479c405736576656ea573636f7065ab73686f702f636861726765a36b6579a76f726465722d37")
	resume := func(key string, notes map[string]string) map[string]string {
		claim, _, err := s.Store().Reserve(t.Context(), onceward.Request{Scope: scope, Key: key, Fingerprint: onceward.NoFingerprint, Notes: notes})
		require.NoError(t, err)
		_, err = oncequeue.Resumer(s.handle, s.deadLetter)(t.Context(), claim, input)
		require.Equal(t, onceward.StateFailed, onceward.StateOf(err), "%v", err)
		defer func() { assert.NoError(t, claim.Discard(t.Context())) }()
		return claim.Notes()
	}
	s.returns(onceward.Final(errUnclear))
	noted := map[string]string{"dead-letter": "timed out"}
	assert.Equal(t, noted, resume("written", nil))
	resume("read", noted)
	assert.Equal(t, 1, s.runs, "the note keeps the handler from running again")

	letter := oncequeue.Letter{Message: order("seven").Message, Scope: "shop/charge", Key: "order-7", Reason: "timed out"}
	assert.Equal(t, []oncequeue.Letter{letter, letter}, s.letters)
}

func TestPinnedRecordOfTheFirstSubscription(t *testing.T) {
	const scope, stored = "shop/charge/subscriptions", `"2026-03-31T14:00:00.000000005Z"`
	s := newShop(t, onceward.Options{})
	created := time.Date(2026, time.March, 31, 14, 0, 0, 5, time.UTC)

	_, err := s.guard().FirstSubscribed(t.Context(), "WRITTEN", created)
	require.NoError(t, err)
	rec, err := s.Store().Get(t.Context(), scope, "WRITTEN")
	require.NoError(t, err)
	assert.Equal(t, stored, string(rec.Response.Body))

	s.plant(onceward.Request{Scope: scope, Key: "READ", Kind: "subscription", Fingerprint: onceward.NoFingerprint}, []byte(stored))
	first, err := s.guard().FirstSubscribed(t.Context(), "READ", created.Add(time.Hour))
	require.NoError(t, err)
	assert.Equal(t, created, first.UTC())
}
