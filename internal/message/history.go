package message

// A delivered message leaves no trace, so a store keeps the IDs of all that copies have brought it.
// They are in settings with the names "outbox-copy/1", "outbox-copy/2" and so on, each written
// in the commit that brought its messages. A value is the source's name after its length, as
// a varint, and then 16 bytes for each ID.

import (
	"context"
	"encoding/binary"
	"fmt"
	"strconv"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/uuid"
)

// history is the messages that copies have brought to a store.
type history struct {
	// sources has the name of the store that each came from. It is empty if that no longer had the message.
	sources map[uuid.UUID]string
	entries int
}

func (h *history) nextSetting() string { return "outbox-copy/" + strconv.Itoa(h.entries+1) }

func (h *history) has(id uuid.UUID) bool {
	_, found := h.sources[id]
	return found
}

// add counts one more setting.
func (h *history) add(source string, ids []uuid.UUID) {
	h.entries++
	for _, id := range ids {
		h.sources[id] = source
	}
}

func encodeEntry(source string, ids []uuid.UUID) string {
	b := append(binary.AppendUvarint(nil, uint64(len(source))), source...)
	for _, id := range ids {
		b = append(b, id[:]...)
	}
	return string(b)
}

func decodeEntry(b []byte) (source string, ids []uuid.UUID, ok bool) {
	length, n := binary.Uvarint(b)
	if n <= 0 || length > uint64(len(b)-n) {
		return "", nil, false
	}
	end := n + int(length)
	const idSize = len(uuid.UUID{})
	for source, b = string(b[n:end]), b[end:]; len(b) >= idSize; b = b[idSize:] {
		ids = append(ids, uuid.UUID(b))
	}
	return source, ids, len(b) == 0
}

func readHistory(ctx context.Context, d driver.Driver) (history, error) {
	h := history{sources: map[uuid.UUID]string{}}
	for {
		value, err := d.Setting(ctx, h.nextSetting())
		if err != nil || value == "" {
			return h, err
		}
		source, ids, ok := decodeEntry([]byte(value))
		if !ok {
			return h, driver.Damaged(driver.ID{}, fmt.Sprintf("the setting %q cannot be read", h.nextSetting()))
		}
		h.add(source, ids)
	}
}
