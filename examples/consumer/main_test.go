package main

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The test binary stands in for the program.
const asProgram = "CONSUMER_TEST_RUN_MAIN"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	m.Run()
}

type shop struct {
	t   *testing.T
	dir string
}

func newShop(t *testing.T) shop {
	s := shop{t, t.TempDir()}
	require.NoError(t, os.Mkdir(filepath.Join(s.dir, "queue"), 0o700))
	return s
}

func (s shop) enqueue(id, body string) {
	require.NoError(s.t, os.WriteFile(filepath.Join(s.dir, "queue", id), []byte(body), 0o600))
}

func (s shop) consume(status int, flags ...string) string {
	self, err := os.Executable()
	require.NoError(s.t, err)
	ctx, cancel := context.WithTimeout(s.t.Context(), time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, self, append([]string{"-dir", s.dir, "-quiet", "100ms"}, flags...)...)
	cmd.Env = append(os.Environ(), asProgram+"=1", "GORACE="+os.Getenv("GORACE")+" atexit_sleep_ms=0")
	output, _ := cmd.CombinedOutput()
	require.Equal(s.t, status, cmd.ProcessState.ExitCode(), string(output))
	return string(output)
}

func (s shop) charged() int {
	charges, err := provider{file: filepath.Join(s.dir, "charges")}.charges()
	require.NoError(s.t, err)
	return strings.Count(charges, "\n")
}

func TestAPaymentIsChargedOnceWhereverTheConsumerCrashes(t *testing.T) {
	for point, chargedByThen := range map[string]int{"before-call": 0, "after-call": 1, "after-note": 1, "before-ack": 1} {
		t.Run(point, func(t *testing.T) {
			s := newShop(t)
			s.enqueue("order-7", `{"cents":1200}`)
			s.consume(137, "-crash", point)
			assert.Equal(t, chargedByThen, s.charged())
			assert.Contains(t, s.consume(0), `"order-7": acknowledge`)
			assert.Equal(t, 1, s.charged())
		})
	}
}

func TestTheNoteSettlesAChargeThatTheProviderCannotFind(t *testing.T) {
	s := newShop(t)
	s.enqueue("order-7", `{"cents":1200}`)
	s.consume(137, "-crash", "after-note")
	require.NoError(t, os.Remove(filepath.Join(s.dir, "charges")))
	assert.Contains(t, s.consume(0), `"order-7": acknowledge`)
	assert.Zero(t, s.charged())
}

func TestEachFailureGetsItsOwnAction(t *testing.T) {
	s := newShop(t)
	s.enqueue("declined", `{"cents":999999}`)
	s.enqueue("garbled", `{`)
	s.enqueue("good", `{"cents":5}`)
	assert.Regexp(t, `(?s)\n"declined": dead-letter\n.*\n"garbled": dead-letter\n.*\n"good": redeliver\n"good": acknowledge\n$`, s.consume(0, "-busy", "1"))
	letters, err := filepath.Glob(filepath.Join(s.dir, "dead-*"))
	require.NoError(t, err)
	assert.Len(t, letters, 2)

	s.enqueue("good", `{"cents":6}`) // another payment under an ID that is taken
	assert.Contains(t, s.consume(0), `"good": dead-letter`)
	assert.Equal(t, 1, s.charged())
}
