package oncesql

import (
	"context"
	"database/sql"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/ctxmutex"
	"github.com/onceward/onceward/internal/lifecycle"
	"github.com/onceward/onceward/internal/logonce"
	"github.com/onceward/onceward/internal/redact"
)

// Attach readies db for use with store, until the store closes. It creates the tables of [Schema]
// if they are missing, and refuses a database that it cannot rely on, with an error that matches
// [onceward.ErrUnavailable]. Then it starts the reconciler, the cleaning of receipts and the
// forwarding of messages. Close the store before db.
//
// Call it when the program starts. [Middleware] does so itself, and [Do] at its first call. [Step] and
// [Send] insist on it, because what a crash leaves of theirs must not wait for some later request.
func Attach(ctx context.Context, store *onceward.Store, db *sql.DB) error {
	_, err := attachAtStart(ctx, store, db)
	return err
}

// An attachment is one store's use of one pool.
type attachment struct {
	database
	store *onceward.Store
	opts  onceward.Options
	// storeID marks the rows that this store writes, and databaseID is in the row databaseRow.
	storeID, databaseID string

	// starting is held while the fields above are set, and ready says that they are.
	starting ctxmutex.Mutex
	ready    atomic.Bool
	// atStart means that the program called Attach or Middleware, as it will after a restart.
	atStart atomic.Bool

	// sent gets a value when a transaction has written a message.
	sent chan struct{}
	// nextCleaning belongs to cleaning.
	cleaning     sync.Mutex
	nextCleaning driver.Time
	faults       logonce.Faults
}

type pair struct {
	store *onceward.Store
	db    *sql.DB
}

// attachments has the *attachment of each pair whose store is open.
var attachments sync.Map

func attachAtStart(ctx context.Context, store *onceward.Store, db *sql.DB) (*attachment, error) {
	a, err := attach(ctx, store, db)
	if err == nil {
		a.atStart.Store(true)
	}
	return a, err
}

// attach returns the pair's attachment, which it starts if need be.
func attach(ctx context.Context, store *onceward.Store, db *sql.DB) (*attachment, error) {
	if store == nil || db == nil {
		return nil, invalid("the store or the database is nil; open both first")
	}
	if err := context.Cause(store.Context()); err != nil {
		return nil, unavailable(err)
	}
	key := pair{store, db}
	found, ok := attachments.Load(key)
	if !ok {
		found, ok = attachments.LoadOrStore(key, &attachment{
			database: database{db: db, writer: ctxmutex.New()},
			store:    store, opts: store.Options(), starting: ctxmutex.New(), sent: make(chan struct{}, 1),
		})
		if !ok {
			context.AfterFunc(store.Context(), func() { attachments.Delete(key) })
		}
	}
	a := found.(*attachment)
	if a.ready.Load() {
		return a, nil
	}
	if err := a.start(ctx); err != nil {
		return nil, unavailable(fmt.Errorf("attaching the SQL database: %w", err))
	}
	return a, nil
}

func (a *attachment) start(ctx context.Context) (err error) {
	if err := a.starting.Lock(ctx); err != nil {
		return err
	}
	defer a.starting.Unlock()
	if a.ready.Load() {
		return nil
	}
	if err := a.store.Require(onceward.Writes); err != nil {
		return err
	}
	if a.dialect, err = dialectOf(ctx, a.db); err != nil {
		return err
	}
	if err := a.findTables(ctx); err != nil {
		return err
	}
	if err := a.checkRollback(ctx); err != nil {
		return err
	}
	if a.databaseID, err = a.identify(ctx); err != nil {
		return err
	}
	ids, err := a.store.IDs(ctx)
	if err != nil {
		return err
	}
	a.storeID = ids[0]
	if err := a.store.AddReconciler(a.reconcilerName(), a.reconcile); err != nil {
		return err
	}
	a.warnIfNeverFlushed(ctx)
	a.startTasks()
	a.ready.Store(true)
	return nil
}

func (a *attachment) warnIfNeverFlushed(ctx context.Context) {
	var never bool
	if a.ignoresFlushes != "" && a.db.QueryRowContext(ctx, a.ignoresFlushes).Scan(&never) == nil && never {
		a.opts.Logger.Error("onceward: the SQL database has fsync off, so a power cut can take back commits whose records say completed; turn it on outside tests")
	}
}

// startTasks begins the background work. Under package oncetest, that runs when the test moves the clock.
func (a *attachment) startTasks() {
	tasks := []struct {
		name string
		run  func(context.Context) error
		wake <-chan struct{}
	}{
		{"forwarding messages", a.forward, a.sent},
		{"cleaning receipts", a.cleanIfDue, nil},
	}
	for _, task := range tasks {
		run := func(ctx context.Context) {
			if _, hasGap := a.store.Gap(); hasGap {
				return // it does not know all its records, and may be a copy of a store in service
			}
			if err := task.run(ctx); err != nil && ctx.Err() == nil {
				a.logOnce("onceward: "+task.name+" failed, and is tried again", "error", redact.Error(err))
			}
		}
		if scheduler, underTest := a.store.Driver().(driver.Scheduler); underTest {
			scheduler.Schedule(func() { run(a.store.Context()) })
			continue
		}
		a.store.Go(func(ctx context.Context) {
			ticker := time.NewTicker(lifecycle.Tick)
			defer ticker.Stop()
			for ctx.Err() == nil {
				run(ctx)
				select {
				case <-ticker.C:
				case <-task.wake:
				case <-ctx.Done():
				}
			}
		})
	}
}

// logOnce warns, unless it has said the same lately.
func (a *attachment) logOnce(message string, args ...any) {
	if a.faults.IsNew(fmt.Sprint(message, args), a.store.Driver().Now()) {
		a.opts.Logger.Warn(message, args...)
	}
}

// now is the wall time by the store's clock, which its replicas share.
func (a *attachment) now() time.Time {
	d := a.store.Driver()
	return d.Epoch().Add(time.Duration(d.Now()))
}

// dueAfter returns the value of the column due for a row that is kept for d.
func (a *attachment) dueAfter(d time.Duration) int64 { return a.now().Add(d).Unix() + 1 }

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", onceward.ErrInvalid, fmt.Sprintf(format, args...))
}

func unavailable(cause error) error { return fmt.Errorf("%w: %w", onceward.ErrUnavailable, cause) }
