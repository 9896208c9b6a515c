package postgres

import (
	"testing"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/storetest"
)

func TestBehaviour(t *testing.T) {
	t.Parallel()
	storetest.Run(t, func(t *testing.T, opts onceward.Options) storetest.Env {
		e := &env{database: newDatabase(t), opts: Options{Store: opts}}
		e.current = e.replica(e.opts)
		return e
	})
}

type env struct {
	*database
	opts    Options
	current replica
}

func (e *env) Store() *onceward.Store { return e.current.Store }

func (e *env) Advance(d time.Duration) {
	e.advance(d, e.current)
	e.current.tick()
}

func (e *env) Crash() {
	e.current.backend.stop(onceward.ErrClosed)
	e.lapse(e.current)
	e.current = e.replica(e.opts)
	e.current.tick()
}
