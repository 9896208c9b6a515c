package oncewatermill_test

import (
	"bufio"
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
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/contrib/oncewatermill"
	"github.com/onceward/onceward/oncequeue"
)

// With this variable the test binary is a consumer, of a folder and a number of messages.
const asConsumer = "ONCEWATERMILL_TEST_CONSUMER"

func TestMain(m *testing.M) {
	if os.Getenv(asConsumer) == "" {
		m.Run()
		return
	}
	count, _ := strconv.Atoi(os.Args[2])
	if err := consume(folder(os.Args[1]), count); err != nil {
		log.Fatal(err)
	}
}

// folder is a broker that outlasts its consumer's process. Each topic is a file of UUIDs.
type folder string

func (f folder) add(topic, line string) error {
	file, err := os.OpenFile(filepath.Join(string(f), topic), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = file.WriteString(line + "\n")
	return errors.Join(err, file.Close())
}

// count returns how often each line is in a topic.
func (f folder) count(topic string) map[string]int {
	data, _ := os.ReadFile(filepath.Join(string(f), topic))
	count := map[string]int{}
	for _, line := range strings.Fields(string(data)) {
		count[line]++
	}
	return count
}

func (f folder) Publish(topic string, msgs ...*message.Message) error {
	for _, msg := range msgs {
		if err := f.add(topic, string(msg.Payload)+"="+msg.UUID); err != nil {
			return err
		}
	}
	return nil
}

func (folder) Close() error { return nil }

// consume handles those of the first count messages that are not acknowledged, 16 at a time.
// A message's effect is a line in a file, and it prints an empty one before that.
func consume(f folder, count int) error {
	receipt := func(key string) *message.Message { return message.NewMessage(watermill.NewUUID(), []byte(key)) }
	reconcile := func(_ context.Context, rec *onceward.Record) (onceward.Verdict, error) {
		if f.count("effects")[rec.Key] > 0 {
			_ = f.add("verdicts", "after")
			return oncewatermill.Completed(receipt(rec.Key))
		}
		return onceward.Verdict{State: onceward.StateRetryable, Certain: true}, f.add("verdicts", "before")
	}
	store, err := onceward.Open(filepath.Join(string(f), "once.db"), onceward.Options{Logger: quiet, Reconcilers: map[string]onceward.Reconciler{"charge": reconcile}})
	if err != nil {
		return err
	}
	defer store.Close()
	guard, guardErr := oncequeue.New(store, oncequeue.Options{Scope: "shop", Kind: "charge", DeadLetter: oncewatermill.DeadLetterTo(f, "dead"), MinDelay: 10 * time.Millisecond})
	router, routerErr := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	if err := errors.Join(guardErr, routerErr); err != nil {
		return err
	}
	sub := &subscriber{messages: make(chan *message.Message)}
	router.AddHandler("charge", "orders", sub, "receipts", f, func(msg *message.Message) ([]*message.Message, error) {
		fmt.Println()
		time.Sleep(time.Millisecond) // so that kills land on both sides of the effect
		err := f.add("effects", msg.UUID)
		time.Sleep(time.Millisecond)
		return []*message.Message{receipt(msg.UUID)}, err
	}).AddMiddleware(oncewatermill.Middleware(guard))

	go func() {
		defer router.Close()
		<-router.Running()
		var wg sync.WaitGroup
		slots, done := make(chan struct{}, 16), f.count("acknowledged")
		for i := range count {
			if uuid := strconv.Itoa(i); done[uuid] == 0 {
				slots <- struct{}{}
				wg.Go(func() {
					<-sub.send(uuid).Acked()
					_ = f.add("acknowledged", uuid) // the test counts them
					<-slots
				})
			}
		}
		wg.Wait()
	}()
	return router.Run(context.Background())
}

func TestKillsOfTheConsumerGiveEachEffectAndEachReturnedMessageOnce(t *testing.T) {
	t.Parallel()
	messages, kills := 300, 5
	if os.Getenv("ONCEWARD_LONG") != "" {
		messages, kills = 10_000, 50
	}
	f, batch := folder(t.TempDir()), messages/kills
	self, err := os.Executable()
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 4*time.Minute)
	defer cancel()
	consumer := func(count int) *exec.Cmd {
		cmd := exec.CommandContext(ctx, self, string(f), strconv.Itoa(count))
		cmd.Env, cmd.Stderr = append(os.Environ(), asConsumer+"=1", "GORACE="+os.Getenv("GORACE")+" atexit_sleep_ms=0"), t.Output()
		return cmd
	}
	random := rand.New(rand.NewPCG(1, 2))
	for round := range kills {
		cmd := consumer((round + 1) * batch)
		stdout, err := cmd.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		progress := bufio.NewScanner(stdout)
		for range 1 + random.IntN(batch) {
			require.True(t, progress.Scan())
		}
		require.NoError(t, cmd.Process.Kill())
		_ = cmd.Wait()
	}
	require.NoError(t, consumer(messages).Run())

	// A receipt may be published again, but only under the UUID by which its consumers know it.
	receipts, effects := map[string]int{}, f.count("effects")
	for line := range f.count("receipts") {
		key, _, _ := strings.Cut(line, "=")
		receipts[key]++
	}
	for i := range messages {
		require.Equal(t, 1, effects[strconv.Itoa(i)], "the effects of message %d", i)
		require.Equal(t, 1, receipts[strconv.Itoa(i)], "the receipts of message %d", i)
	}
	assert.Len(t, f.count("acknowledged"), messages)
	assert.Empty(t, f.count("dead"))
	t.Logf("%d kills cut work short, by its effect: %v", kills, f.count("verdicts"))
	assert.NotEmpty(t, f.count("verdicts"))
}
