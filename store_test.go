package onceward_test

import (
	"testing"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/storetest"
	"github.com/onceward/onceward/oncetest"
)

func TestBehaviour(t *testing.T) {
	for name, journal := range map[string]bool{"file": false, "journal": true} {
		t.Run(name, func(t *testing.T) {
			storetest.Run(t, func(t *testing.T, opts onceward.Options) storetest.Env {
				opts.Journal = journal
				return oncetest.New(t, opts)
			})
		})
	}
}
