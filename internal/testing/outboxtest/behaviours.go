package outboxtest

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/outbox"
)

var behaviours = []struct {
	name string
	test func(*suite)
}{
	{"a message exists only if its transaction commits", func(s *suite) {
		s.ErrorIs(s.env.Transact(s.store, func(send Send) error {
			_, err := send(outbox.Message{Topic: "t", Body: []byte("never")})
			s.NoError(err)
			return errDown
		}), errDown)
		sent := outbox.Message{Topic: "t\x00'\xff", Key: "\x00k\xfe", Body: []byte("\x00\xff\\")}
		var id string
		s.NoError(s.env.Transact(s.store, func(send Send) (err error) {
			id, err = send(sent)
			return err
		}))
		got := make(chan outbox.Delivery, 2)
		s.relay(outbox.Options{}, func(_ context.Context, d outbox.Delivery) error { got <- d; return nil })
		s.Len(s.tried(1), 1)
		s.Equal(outbox.Delivery{Message: sent, ID: id, Attempt: 1}, <-got)
	}},

	{"a refused message keeps its transaction from committing", func(s *suite) {
		largest := outbox.Message{Topic: strings.Repeat("t", 255), Key: strings.Repeat("k", 1024), Body: make([]byte, 1<<20)}
		for _, m := range []outbox.Message{{}, {Topic: largest.Topic + "t"}, {Topic: "t", Key: largest.Key + "k"}, {Topic: "t", Body: make([]byte, 1<<20+1)}} {
			s.Error(s.env.Transact(s.store, func(send Send) error {
				_, err := send(outbox.Message{Topic: "t"})
				s.NoError(err)
				_, err = send(m)
				s.ErrorIs(err, onceward.ErrInvalid)
				return nil
			}))
		}
		s.NoError(s.env.Transact(s.store, func(send Send) error {
			_, err := send(largest)
			return err
		}))
		s.Len(s.pending(outbox.Filter{}), 1)
	}},

	{"each key keeps its order through failures and restarts", func(s *suite) {
		var (
			mu              sync.Mutex
			random          = rand.New(rand.NewPCG(1, 2))
			sent, got, busy = map[string][]string{}, map[string][]string{}, map[string]bool{}
		)
		deliver := func(ctx context.Context, d outbox.Delivery) error {
			mu.Lock()
			assert.False(s.t, busy[d.Key], "two at once under one key")
			busy[d.Key], got[d.Key] = true, append(got[d.Key], d.ID)
			assert.LessOrEqual(s.t, len(busy), 3)
			fails := random.IntN(4) == 0
			mu.Unlock()
			time.Sleep(time.Millisecond)
			mu.Lock()
			defer mu.Unlock()
			delete(busy, d.Key)
			if fails {
				return errDown
			}
			return ctx.Err()
		}
		opts := outbox.Options{Concurrency: 3, MinDelay: time.Millisecond, MaxDelay: 4 * time.Millisecond}
		for range 3 {
			bodies := make([]string, 20)
			for i := range bodies {
				bodies[i] = string(rune('a' + random.IntN(6)))
			}
			for i, id := range s.send(bodies...) {
				sent[bodies[i]] = append(sent[bodies[i]], id)
			}
			before := s.stats().Messages
			stop := s.relay(opts, deliver)
			s.await("some deliveries", func() bool { return s.stats().Messages < before-5 })
			stop()
			s.NoError(s.store.Shutdown(s.ctx))
			s.open()
		}
		stop := s.relay(opts, deliver)
		s.drained()
		stop()
		for key := range got {
			got[key] = slices.Compact(got[key])
		}
		s.Equal(sent, got)
	}},

	{"a parked or delayed message holds up only its own key", func(s *suite) {
		ids := s.send("a!", "a2", "b?", "b2", "c1")
		stop := s.relay(outbox.Options{MinDelay: time.Hour}, func(_ context.Context, d outbox.Delivery) error {
			return map[string]error{"a!": onceward.Final(errDown), "b?": errDown}[string(d.Body)]
		})
		s.ElementsMatch([]string{"a!", "b?", "c1"}, s.tried(3))
		stop()
		left, stats := s.pending(outbox.Filter{}), s.stats()
		s.Equal([]int64{4, 1}, []int64{stats.Messages, stats.ParkedMessages})
		s.Positive(stats.OldestMessage)
		s.True(left[0].Parked && left[0].NextAttempt.IsZero())
		s.Equal([]int{1, 0, 1, 0}, []int{left[0].Attempts, left[1].Attempts, left[2].Attempts, left[3].Attempts})
		s.Contains(left[2].Error, "is down")
		s.WithinRange(left[2].NextAttempt, time.Now().Add(20*time.Minute), time.Now().Add(61*time.Minute))
		s.True(left[1].NextAttempt.IsZero() && left[3].NextAttempt.IsZero(), "they are queued")

		s.relay(outbox.Options{}, accept)
		s.Empty(s.tried(0))
		n, err := outbox.Drop(s.ctx, s.store, outbox.Filter{IDs: ids[:1]})
		s.NoError(err)
		s.Equal(1, n)
		s.Equal([]string{"a2"}, s.tried(1))
		n, err = outbox.Retry(s.ctx, s.store, outbox.Filter{Key: "b"})
		s.NoError(err)
		s.Equal(2, n)
		s.Equal([]string{"b?", "b2"}, s.tried(2))
		s.drained()

		var trail []string
		for e, err := range s.store.Audit(s.ctx, onceward.AuditFilter{}) {
			s.NoError(err)
			trail = append(trail, fmt.Sprint(e.Action, " ", e.Count))
		}
		s.ElementsMatch([]string{"outbox_drop 1", "outbox_retry 2"}, trail)
	}},

	{"dropping a message in flight lets no other overtake it", func(s *suite) {
		answers := make(chan error)
		s.relay(outbox.Options{}, answerWith(answers))
		ids := s.send("a1", "a2")
		s.Equal([]string{"a1"}, s.tried(1))
		_, err := outbox.Drop(s.ctx, s.store, outbox.Filter{IDs: ids[:1]})
		s.NoError(err)
		s.Empty(s.tried(0))
		close(answers)
		s.Equal([]string{"a2"}, s.tried(1))
	}},

	{"a retry is not undone by the attempt that would have parked", retryUnderWay(2)},
	{"a retry is not undone by the attempt that would have delayed", retryUnderWay(0)},

	{"shutdown records the delivery under way and begins no more", func(s *suite) {
		answers := make(chan error)
		stop := s.relay(outbox.Options{}, answerWith(answers))
		s.send("a1", "a2")
		s.Equal([]string{"a1"}, s.tried(1))
		ended, cancel := context.WithCancel(s.ctx)
		cancel()
		s.Error(s.store.Shutdown(ended))
		close(answers)
		s.NoError(s.store.Shutdown(s.ctx))
		stop()
		s.open()
		s.relay(outbox.Options{}, accept)
		s.Equal([]string{"a2"}, s.tried(1))
	}},

	{"a stopped delivery is not counted, and the next relay repeats it", func(s *suite) {
		s.send("a")
		stop := s.relay(outbox.Options{MaxAttempts: 1}, answerWith(nil))
		s.Len(s.tried(1), 1)
		stop()
		s.relay(outbox.Options{MaxAttempts: 1}, answerWith(nil))
		s.Len(s.tried(1), 1)
		s.ErrorContains(outbox.Relay(s.ctx, s.store, accept, outbox.Options{}), "already has a relay")
		s.NoError(s.store.Close())
		s.NoError(s.store.Shutdown(s.ctx))
		s.open()
		s.Zero(s.pending(outbox.Filter{})[0].Attempts)
	}},

	{"an import keeps IDs and states, and its setting admits it once", func(s *suite) {
		box, err := s.store.Outbox(s.ctx)
		s.NoError(err)
		made := time.Now().Add(-48 * time.Hour)
		batch := driver.MessageBatch{Setting: "imported", Value: "\x00yes"}
		for i := range 600 { // more than a page
			id := fmt.Sprintf("msg_00000000-0000-4000-8000-%012d", i)
			batch.Messages = append(batch.Messages, driver.Message{ID: id, Topic: "t", Key: "a", Body: fmt.Append(nil, i), CreatedAt: made})
		}
		batch.Messages[0].Parked, batch.Messages[0].Attempts, batch.Messages[0].Error = true, 7, "refused"
		batch.Messages[599].Key = "b"
		s.NoError(box.Import(s.ctx, batch))
		s.ErrorIs(box.Import(s.ctx, batch), driver.ErrConflict)
		s.ErrorIs(box.Import(s.ctx, driver.MessageBatch{Messages: []driver.Message{{ID: "7", Topic: "t"}}}), onceward.ErrInvalid)
		value, err := s.store.Driver().Setting(s.ctx, batch.Setting)
		s.NoError(err)
		s.Equal(batch.Value, value)

		listed := s.pending(outbox.Filter{})
		s.Len(listed, 600)
		for i, p := range listed {
			m := batch.Messages[i]
			s.Equal([]any{m.ID, m.Body, m.Parked, m.Attempts, m.Error}, []any{p.ID, p.Body, p.Parked, p.Attempts, p.Error})
			s.WithinDuration(made, p.CreatedAt, time.Second)
		}
		s.relay(outbox.Options{}, accept)
		s.Equal([]string{"599"}, s.tried(1))
		n, err := outbox.Drop(s.ctx, s.store, outbox.Filter{Key: "a"})
		s.NoError(err)
		s.Equal(599, n)
		s.Empty(s.tried(0))
	}},
}

func retryUnderWay(maxAttempts int) func(*suite) {
	return func(s *suite) {
		answers := make(chan error, 1)
		answers <- errDown
		s.relay(outbox.Options{MaxAttempts: maxAttempts, MinDelay: time.Millisecond}, answerWith(answers))
		s.send("a")
		s.Len(s.tried(2), 2)
		_, err := outbox.Retry(s.ctx, s.store, outbox.Filter{})
		s.NoError(err)
		s.Empty(s.tried(0), "never beside itself")
		answers <- errDown
		s.Equal([]string{"a"}, s.tried(1))
		s.Zero(s.pending(outbox.Filter{})[0].Attempts)
	}
}
