package console

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/outbox"
)

func (f *fixture) parked() int64 {
	st, err := f.store.Stats(f.Context())
	require.NoError(f, err)
	return st.ParkedMessages
}

func TestParkedMessagesAreRetriedAndDropped(t *testing.T) {
	f := newFixture(t)
	receipts := f.sendMessages("receipts", 3)
	f.sendMessages("invoices", pageRows)
	ctx, stop := context.WithCancel(t.Context())
	go func() {
		assert.Eventually(t, func() bool { return f.parked() == pageRows+3 }, time.Minute, time.Millisecond)
		stop()
	}()
	_ = outbox.Relay(ctx, f.store, func(context.Context, outbox.Delivery) error { return onceward.Final(errors.New("410 Gone")) }, outbox.Options{})

	f.get("").has(http.StatusOK, "The outbox needs you")
	assert.Len(t, f.get("outbox?parked=1").everyName(), pageRows+3)
	list := f.get("outbox?topic=receipts").has(http.StatusOK, "parked 410 Gone")
	assert.NotContains(t, list.html, "private body")
	list.follow("receipts").has(http.StatusOK, "private body")

	for _, action := range []string{"drop", "retry", "ask-drop"} {
		list.submit("do", action).has(http.StatusBadRequest, "No message is ticked")
	}
	f.post("outbox", url.Values{"do": {"drop"}, "id": {""}})
	question := list.submit("do", "ask-drop", "id", receipts[0]).has(http.StatusOK, "Drop 1 message undelivered?")
	assert.EqualValues(t, pageRows+3, f.parked())
	question.submit("do", "drop", "id", receipts[0]).has(http.StatusOK, "Dropped 1 message")
	list.submit("do", "retry", "id", receipts[1]).has(http.StatusOK, "will retry 1 message")
	list.submit("do", "retry-parked").has(http.StatusOK, "will retry 1 message")
	assert.EqualValues(t, pageRows, f.parked())
	assert.Regexp(t, "outbox retry .* maria .* outbox drop .* maria", f.get("audit").text())
}
