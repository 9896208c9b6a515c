package oncesql

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/uuid"
	"github.com/onceward/onceward/outbox"
)

const (
	messagePlace = "oncesql message"
	// Of the oldest forwardWindow messages, up to forwardBatch move in one transaction.
	forwardWindow = 1024
	forwardBatch  = 64
)

type messageHead struct {
	ID        string    `json:"id"`
	Topic     []byte    `json:"topic"`
	Key       []byte    `json:"key,omitempty"`
	Trace     []byte    `json:"trace,omitempty"`
	CreatedAt time.Time `json:"created"`
}

// Send writes a message that is delivered if, and only if, tx commits, and returns its ID. ctx and
// tx are those that [Do], [Step] or [Commit] gave the work, and the program has called [Attach] or
// [Middleware].
//
// The message moves to the store's outbox just after the commit, and [outbox.Relay] delivers it from
// there. Messages with one topic and key are delivered in the order in which they were written.
// That is the order of their commits if each transaction first locks the row that the key stands for.
func Send(ctx context.Context, tx *sql.Tx, m outbox.Message) (id string, err error) {
	w := workTxOf(ctx)
	for w != nil && w.tx != tx {
		w = w.outer
	}
	switch {
	case w == nil:
		return "", invalid("oncesql.Send needs the context and the transaction that Do, Step or Commit gave the work")
	case !w.atStart.Load():
		return "", notAttached("Send")
	}
	if err := driver.CheckMessage(m.Topic, m.Key, m.Body); err != nil {
		return "", err
	}
	if _, err := w.store.Outbox(ctx); err != nil {
		return "", err
	}
	head := messageHead{ID: "msg_" + uuid.New().String(), Topic: []byte(m.Topic), Key: []byte(m.Key), CreatedAt: w.now()}
	if tracer, ok := w.opts.Observer.(onceward.Tracer); ok {
		head.Trace = []byte(tracer.Trace(ctx))
	}
	lane := digest(w.storeID, m.Topic, m.Key)
	packed, err := pack(ctx, w.store, head, m.Body, messagePlace, lane)
	if err != nil {
		return "", err
	}
	if _, err := tx.ExecContext(ctx, w.sql(`INSERT INTO {messages} (store, lane, message) VALUES (?, ?, ?)`), w.storeID, lane, packed); err != nil {
		return "", err
	}
	w.hasSent.Store(true)
	return head.ID, nil
}

func (a *attachment) wakeForwarder() {
	select {
	case a.sent <- struct{}{}:
	default:
	}
}

// forward moves the committed messages to the store's outbox.
func (a *attachment) forward(ctx context.Context) error {
	if waiting, err := a.hasMessages(ctx, `1 = 1`); err != nil || !waiting {
		return err
	}
	stores, err := a.store.IDs(ctx)
	if err != nil {
		return err
	}
	var failures error
	for _, store := range slices.Backward(stores) { // those that were copied in are older
		failures = errors.Join(failures, a.forwardFor(ctx, store))
	}
	return failures
}

func (a *attachment) hasMessages(ctx context.Context, condition string, args ...any) (waiting bool, err error) {
	err = a.db.QueryRowContext(ctx, a.sql(`SELECT EXISTS (SELECT 1 FROM {messages} WHERE `+condition+`)`), args...).Scan(&waiting)
	return waiting, err
}

func (a *attachment) forwardFor(ctx context.Context, store string) error {
	for {
		if waiting, err := a.hasMessages(ctx, `store = ?`, store); err != nil || !waiting {
			return err
		}
		var (
			moved      int
			unreadable error
		)
		err := a.maintain(ctx, func(ctx context.Context, tx *sql.Tx) (err error) {
			moved, unreadable, err = a.moveBatch(ctx, tx, store)
			return err
		})
		if err != nil || moved == 0 {
			return errors.Join(err, unreadable)
		}
	}
}

// moveBatch imports some messages into the outbox, and then deletes them. A crash in between
// repeats them under the same IDs. It takes one of each lane, so no repeat comes after the next
// message. A message that cannot be read holds up its own lane.
func (a *attachment) moveBatch(ctx context.Context, tx *sql.Tx, store string) (moved int, unreadable, err error) {
	// One replica forwards at a time.
	if err := a.lock(ctx, tx, digest(messagePlace, store), store); err != nil {
		return 0, nil, err
	}
	firsts, err := a.firstOfEachLane(ctx, tx, store)
	if err != nil {
		return 0, nil, err
	}
	var (
		batch   driver.MessageBatch
		numbers []int64
	)
	for _, number := range firsts {
		var (
			lane   string
			packed []byte
		)
		if err := tx.QueryRowContext(ctx, a.sql(`SELECT lane, message FROM {messages} WHERE number = ?`), number).Scan(&lane, &packed); err != nil {
			return 0, nil, err
		}
		head, body, err := unpack[messageHead](ctx, a.store, packed, messagePlace, lane)
		if err != nil {
			unreadable = fmt.Errorf("number %d in onceward_messages cannot be read, and holds up the later messages of its topic and key: %w", number, err)
			continue
		}
		numbers = append(numbers, number)
		batch.Messages = append(batch.Messages, driver.Message{
			ID: head.ID, Topic: string(head.Topic), Key: string(head.Key), Body: body, CreatedAt: head.CreatedAt, Trace: string(head.Trace),
		})
		if len(numbers) == forwardBatch {
			break
		}
	}
	if len(numbers) == 0 {
		return 0, unreadable, nil
	}
	box, err := a.store.Outbox(ctx)
	if err != nil {
		return 0, nil, err
	}
	if err := box.Import(ctx, batch); err != nil {
		return 0, nil, err
	}
	return len(numbers), unreadable, execIn(ctx, &a.database, tx, `DELETE FROM {messages} WHERE number IN`, numbers)
}

func (a *attachment) firstOfEachLane(ctx context.Context, tx *sql.Tx, store string) (numbers []int64, err error) {
	rows, err := tx.QueryContext(ctx, a.sql(`SELECT min(number) FROM (
		SELECT number, lane FROM {messages} WHERE store = ? ORDER BY number LIMIT ?
	) oldest GROUP BY lane ORDER BY 1`), store, forwardWindow)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for rows.Next() {
		var number int64
		if err := rows.Scan(&number); err != nil {
			return nil, err
		}
		numbers = append(numbers, number)
	}
	return numbers, rows.Err()
}
