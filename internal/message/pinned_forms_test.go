package message

// These tests hold a message's ID and the history of copies to literals that are in users' stores.
// If one fails, mend the code, not the literal.

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/uuid"
)

var pinnedUUID = uuid.UUID([]byte("0123456789abcdef"))

func TestPinnedFormOfAnID(t *testing.T) {
	const id = "msg_30313233-3435-3637-3839-616263646566"
	assert.Equal(t, id, ID(pinnedUUID))
	parsed, ok := ParseID(id)
	assert.True(t, ok)
	assert.Equal(t, pinnedUUID, parsed)
}

// onlySettings is a driver that can do nothing but read its settings.
type onlySettings struct {
	driver.Driver
	values map[string]string
}

func (d onlySettings) Setting(_ context.Context, name string) (string, error) {
	return d.values[name], nil
}

func TestPinnedFormOfTheHistory(t *testing.T) {
	const first, second = "\x05north0123456789abcdef", "\x00fedcba9876543210"
	ended := uuid.UUID([]byte("fedcba9876543210"))
	assert.Equal(t, first, encodeEntry("north", []uuid.UUID{pinnedUUID}))
	assert.Equal(t, second, encodeEntry("", []uuid.UUID{ended}))

	read, err := readHistory(t.Context(), onlySettings{values: map[string]string{"outbox-copy/1": first, "outbox-copy/2": second}})
	require.NoError(t, err)
	assert.Equal(t, map[uuid.UUID]string{pinnedUUID: "north", ended: ""}, read.sources)
	assert.Equal(t, "outbox-name", nameSetting)
}
