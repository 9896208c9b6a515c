package oncenats_test

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/contrib/oncenats"
	"github.com/onceward/onceward/oncequeue"
)

// With this variable the test binary is a consumer, and its arguments are those of consumeUntilKilled.
const asConsumer = "ONCENATS_TEST_CONSUMER"

func TestMain(m *testing.M) {
	if os.Getenv(asConsumer) != "" {
		log.Fatal(consumeUntilKilled(os.Args[1], os.Args[2], os.Args[3] == "true"))
	}
	m.Run()
}

// consumeUntilKilled has a line in a file as each message's effect, and prints one before it.
func consumeUntilKilled(url, dir string, keepHeld bool) error {
	ctx := context.Background()
	conn, err := nats.Connect(url, nats.Timeout(time.Minute))
	if err != nil {
		return err
	}
	js, err := jetstream.New(conn)
	if err != nil {
		return err
	}
	consumer, consumerErr := js.Consumer(ctx, "ORDERS", "charge")
	dead, deadErr := oncenats.DeadLetterTo(ctx, js, "dead")
	effects, fileErr := os.OpenFile(filepath.Join(dir, "effects"), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err := errors.Join(consumerErr, deadErr, fileErr); err != nil {
		return err
	}
	charge := func(_ context.Context, claim *onceward.Claim, m *oncequeue.Message) error {
		fmt.Println()
		time.Sleep(time.Millisecond) // so that kills land on both sides of the effect
		_, err := fmt.Fprintf(effects, "%s %s\n", m.Body, claim.OperationID())
		time.Sleep(time.Millisecond)
		return err
	}
	reconcile := func(_ context.Context, rec *onceward.Record) (onceward.Verdict, error) {
		lines, err := os.ReadFile(effects.Name())
		state := onceward.StateRetryable
		if bytes.Contains(lines, []byte(rec.OperationID)) {
			state = onceward.StateCompleted
		} else if keepHeld && time.Since(rec.UpdatedAt) < time.Second {
			return onceward.Verdict{}, err // so that the redelivery finds it unknown
		}
		fmt.Fprintln(os.Stderr, state)
		return onceward.Verdict{State: state, Certain: true}, err
	}
	store, err := onceward.Open(filepath.Join(dir, "once.db"), onceward.Options{
		Reconcilers: map[string]onceward.Reconciler{"charge": reconcile},
		Resumers:    map[string]onceward.Resumer{"charge": oncequeue.Resumer(charge, dead)},
		Logger:      quiet,
	})
	if err != nil {
		return err
	}
	guard, err := oncequeue.New(store, oncequeue.Options{Scope: "shop", Kind: "charge", DeadLetter: dead, KeepHeld: keepHeld, MinDelay: 50 * time.Millisecond})
	if err != nil {
		return err
	}
	return oncenats.Consume(ctx, guard, consumer, 16, charge)
}

func TestKillsOfTheConsumerGiveEachEffectOnce(t *testing.T) {
	t.Parallel()
	messages, kills := 300, 5
	if os.Getenv("ONCEWARD_LONG") != "" {
		messages, kills = 10_000, 50
	}
	for _, keepHeld := range []bool{false, true} {
		t.Run(fmt.Sprint("KeepHeld=", keepHeld), func(t *testing.T) {
			t.Parallel()
			s, dir := newShop(t), t.TempDir()
			consumer := s.consumer(jetstream.ConsumerConfig{AckWait: 300 * time.Millisecond})
			effects := func() (bodies []string) {
				data, _ := os.ReadFile(filepath.Join(dir, "effects"))
				for line := range strings.Lines(string(data)) {
					bodies = append(bodies, strings.Fields(line)[0])
				}
				return bodies
			}

			var verdicts bytes.Buffer
			start := func() (progress *bufio.Scanner, kill func()) {
				self, err := os.Executable()
				require.NoError(t, err)
				cmd := exec.CommandContext(t.Context(), self, s.server.URL, dir, strconv.FormatBool(keepHeld))
				cmd.Env, cmd.Stderr = append(os.Environ(), asConsumer+"=1"), &verdicts
				stdout, err := cmd.StdoutPipe()
				require.NoError(t, err)
				require.NoError(t, cmd.Start())
				return bufio.NewScanner(stdout), func() {
					require.NoError(t, cmd.Process.Kill())
					_ = cmd.Wait()
					require.False(t, cmd.ProcessState.Exited(), "it ended by itself: %s", &verdicts)
				}
			}
			random := rand.New(rand.NewPCG(1, 2))
			for round := range kills {
				batch := messages / kills
				for i := round * batch; i < (round+1)*batch; i++ {
					id := [...]string{"", "order-" + strconv.Itoa(i)}[i%2]
					_, err := s.js.Publish(t.Context(), "orders", []byte(strconv.Itoa(i)), jetstream.WithMsgID(id))
					require.NoError(t, err)
				}
				progress, kill := start()
				for range 1 + random.IntN(batch) {
					progress.Scan() // kill reports a consumer that has ended
				}
				kill()
			}
			_, kill := start()
			require.Eventually(t, func() bool {
				info, err := consumer.Info(t.Context())
				return err == nil && drained(info) && len(effects()) >= messages
			}, 2*time.Minute, 50*time.Millisecond)
			kill()

			count := map[string]int{}
			for _, body := range effects() {
				count[body]++
			}
			for i := range messages {
				require.Equal(t, 1, count[strconv.Itoa(i)], "the effects of message %d", i)
			}
			assert.Empty(t, s.letters())
			happened, didNot := strings.Count(verdicts.String(), "completed"), strings.Count(verdicts.String(), "retryable")
			t.Logf("%d kills cut work short %d times after its effect, and %d times before", kills, happened, didNot)
			assert.Positive(t, happened+didNot)
		})
	}
}
