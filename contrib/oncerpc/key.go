package oncerpc

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/onceward/onceward/adapter"
)

// The names of the metadata that this package reads and writes.
const (
	// KeyMetadata holds a request's idempotency key.
	KeyMetadata = "idempotency-key"
	// AgeMetadata holds how long ago the first try was sent, in seconds, with or without a fraction.
	AgeMetadata = "onceward-age"
	// ReplayedMetadata is "true" in the header of a replay.
	ReplayedMetadata = "idempotent-replayed"
)

const maxKeyLength = 255

// keyField returns the field that holds the key, or nil if the message has no such string.
// Its name may be given as in the schema or as in JSON.
func (c *Call) keyField(name string) protoreflect.FieldDescriptor {
	if c.Message == nil {
		return nil
	}
	fields := c.Message.ProtoReflect().Descriptor().Fields()
	field := fields.ByName(protoreflect.Name(name))
	if field == nil {
		field = fields.ByJSONName(name)
	}
	if field == nil || field.Kind() != protoreflect.StringKind || field.IsList() {
		return nil
	}
	return field
}

// sentKeys returns all that the call offers as its key, valid or not.
func (c *Call) sentKeys(fieldName string) []string {
	keys := slices.Concat(c.Metadata[KeyMetadata], c.Metadata["x-idempotency-key"], c.Metadata["x-idempotency"])
	if field := c.keyField(fieldName); field != nil {
		// A default in the schema is no key of the caller's.
		if m := c.Message.ProtoReflect(); m.Has(field) && m.Get(field).String() != "" {
			keys = append(keys, m.Get(field).String())
		}
	}
	return keys
}

// key returns "" for a call that has none. Of two keys it takes neither: if only one of
// them is the same on a retry, the other would run the work again.
func (c *Call) key(field string) (key string, err error) {
	for _, sent := range c.sentKeys(field) {
		next := plainKey(sent)
		if err := checkKey(next); err != nil {
			return "", err
		}
		if key != "" && next != key {
			return "", errors.New("the call has two different keys")
		}
		key = next
	}
	return key, nil
}

// plainKey takes off the quotes that the Idempotency-Key draft asks of HTTP clients.
func plainKey(sent string) string {
	key := strings.Trim(adapter.WithoutRepeats(sent), " \t")
	if unquoted, err := strconv.Unquote(key); err == nil && key[0] == '"' {
		return unquoted
	}
	return key
}

func checkKey(key string) error {
	switch {
	case strings.TrimSpace(key) == "":
		return errors.New("it is blank")
	case utf8.RuneCountInString(key) > maxKeyLength:
		return fmt.Errorf("it is longer than %d characters", maxKeyLength)
	case !utf8.ValidString(key) || strings.ContainsFunc(key, unicode.IsControl):
		return errors.New("it has control characters or is not UTF-8")
	case adapter.IsPlaceholderKey(key):
		return errors.New("it is a missing value or an unexpanded template, which other calls would share")
	}
	return nil
}

// age returns how old the call says it is, or zero if it does not say.
func (c *Call) age() (time.Duration, error) {
	if len(c.Metadata[AgeMetadata]) == 0 {
		return 0, nil
	}
	return adapter.ParseAge(strings.Join(c.Metadata[AgeMetadata], ","))
}
