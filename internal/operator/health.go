package operator

import (
	"context"

	"github.com/onceward/onceward"
)

// Health is [onceward.Store.Health].
var Health = define("health", func(ctx context.Context, s *onceward.Store, _ None, _ Sink[None]) error { return s.Health(ctx) })
