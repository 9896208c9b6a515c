package operator

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/onceward/onceward"
)

// Rekeying is the input of [Rekey].
type Rekeying struct {
	// Newest, if set, is the ID of the key that the operator means the store to use. A service has
	// keys of its own, and no key crosses the socket: it could not open its store again with those.
	Newest string
}

// Rekey encrypts all that the store holds under the newest of its keys.
var Rekey = define("rekey", func(ctx context.Context, s *onceward.Store, in Rekeying, out Sink[onceward.Rekeyed]) error {
	source := s.Options().Keys
	if source == nil {
		return errors.New("the store was opened without keys, so nothing was changed; give it --key-file or Options.Keys, which a running service needs a restart for")
	}
	keys, err := source.Keys(ctx)
	if err != nil {
		return fmt.Errorf("nothing was changed: %w", err)
	}
	if n := len(keys); n > 0 && in.Newest != "" && keys[n-1].ID() != in.Newest {
		return fmt.Errorf("the service's newest key is %s and not %s, so nothing was changed; give it the same key file, "+
			"and restart it if it has a copy that does not change, such as a systemd credential", keys[n-1].ID(), in.Newest)
	}
	return out.last(s.Rekey(ctx, out.Progress))
})

// DescribeEncryption says whether a store is encrypted, and under which keys. It follows "the store is".
func DescribeEncryption(e onceward.Encryption) string {
	if e.Key == "" {
		return "not encrypted"
	}
	text := "encrypted under the key " + e.Key
	if others := slices.DeleteFunc(slices.Clone(e.Needed), func(id string) bool { return id == e.Key }); len(others) > 0 {
		text += ", and still needs " + strings.Join(others, ", ")
	}
	switch {
	case e.Plaintext:
		text += "; plaintext remains until a rekey has finished"
	case e.Unfinished:
		text += "; a rekey has yet to finish"
	}
	return text
}
