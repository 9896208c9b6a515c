package cli_test

import (
	"context"
	"errors"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/outbox"
)

// message sends TOPIC KEY BODY, and sets $ID. With an ERROR, a relay then parks it, so
// it must be the only message that is due.
func (s *scriptStore) message(ts *testscript.TestScript, args []string) {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	ts.Check(s.open(ts).Update(ctx, func(_ context.Context, tx *onceward.Tx) error {
		id, err := outbox.Send(tx, outbox.Message{Topic: args[0], Key: args[1], Body: []byte(args[2])})
		ts.Setenv("ID", id)
		return err
	}))
	if len(args) < 4 {
		return
	}
	relayed := make(chan error, 1)
	go func() {
		relayed <- outbox.Relay(ctx, s.held, func(context.Context, outbox.Delivery) error {
			return onceward.Final(errors.New(args[3]))
		}, outbox.Options{})
	}()
	for parked := false; !parked; {
		for m, err := range outbox.List(ctx, s.held, outbox.Filter{IDs: []string{ts.Getenv("ID")}}) {
			ts.Check(err)
			parked = m.Parked
		}
	}
	stop()
	ts.Check(<-relayed)
}
