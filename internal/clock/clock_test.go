package clock

import (
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestTheEpochFollowsACorrectionOfTheWallClockAndNotItsDrift(t *testing.T) {
	uptime, start, offset := time.Minute, plausible.Add(time.Hour), time.Duration(0)
	c := Resume(Reading{Store: 1e12}, nil, func() (time.Duration, time.Time) { return uptime, start.Add(uptime + offset) }, slog.Default())
	first := c.Epoch()
	for _, change := range []struct{ offset, shown time.Duration }{
		{0, 0}, {step - 1, 0}, {1 - step, 0}, {step, step}, {step / 2, step}, {-time.Hour, -time.Hour},
	} {
		uptime, offset = uptime+time.Hour, change.offset
		require.Equal(t, change.shown, c.Epoch().Sub(first), "with the wall clock off by %v", offset)
	}
}
