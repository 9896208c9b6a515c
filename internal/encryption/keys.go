package encryption

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/ctxmutex"
	"github.com/onceward/onceward/oncekey"
)

const (
	// sourceTimeout bounds one call of the source.
	sourceTimeout = 30 * time.Second
	// reloadEvery is how often the source is asked for a key that it did not have the last time.
	reloadEvery = 5 * time.Second
)

// Options says how a store was opened.
type Options struct {
	// Source is nil for a store that was given no keys.
	Source oncekey.Source
	// AllowMissing accepts a keyring whose keys the source lacks. Nothing may then be written.
	AllowMissing bool
	Logger       *slog.Logger
}

// Keys is the encryption of one open store, and implements driver.Keys. It is safe for concurrent use.
type Keys struct {
	opts Options
	// Start sets these. storage is nil if the driver cannot encrypt, and replicas unless it is shared too.
	driver   driver.Driver
	storage  driver.Encrypter
	replicas *replicas

	current atomic.Pointer[view]
	// loaded is nil without a source.
	loaded atomic.Pointer[keySet]
	// lastLoad is when the source was last asked.
	lastLoad atomic.Pointer[time.Time]

	// mu is held to replace current or loaded, and guards the rest.
	mu sync.Mutex
	// adoptions counts the changes of current.
	adoptions uint64
	// earlier has the writes that may still use a key which is no longer the active one.
	earlier []*writes

	rekeying ctxmutex.Mutex
}

// keySet is every key that the source has given since the store was opened. It is never modified.
type keySet struct {
	byID   map[keyID]*userKey
	newest keyID
}

// userKey has a secret for the values in the store, and one for those outside it.
type userKey struct{ values, external *valueKey }

// New asks the source for its keys, so that a fault there shows before any store is created.
func New(ctx context.Context, opts Options) (*Keys, error) {
	k := &Keys{opts: opts, rekeying: ctxmutex.New()}
	k.current.Store(&view{keys: k, writes: newWrites()})
	if opts.Source == nil {
		return k, nil
	}
	return k, k.load(ctx)
}

// load adds the source's keys to those that are held.
func (k *Keys) load(ctx context.Context) error {
	k.lastLoad.Store(new(time.Now()))
	ctx, cancel := context.WithTimeout(ctx, sourceTimeout)
	defer cancel()
	given, err := k.opts.Source.Keys(ctx)
	if err != nil {
		return fmt.Errorf("reading the keys: %w", err)
	}
	if len(given) == 0 {
		return fmt.Errorf("%w: Keys gave no key; make one with 'onceward keygen'", driver.ErrInvalid)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	set := &keySet{byID: map[keyID]*userKey{}}
	if old := k.loaded.Load(); old != nil {
		maps.Copy(set.byID, old.byID)
	}
	for _, key := range given {
		var id keyID
		if id.UnmarshalText([]byte(key.ID())) != nil {
			return fmt.Errorf("%w: Keys gave the zero Key; make one with oncekey.New", driver.ErrInvalid)
		}
		if set.byID[id] == nil {
			set.byID[id] = &userKey{values: newValueKey(id, key.Derive("stored values")), external: newValueKey(id, key.Derive("external values"))}
		}
		set.newest = id
	}
	k.loaded.Store(set)
	return nil
}

// reload is load for a key that is lacking. It does nothing if the source was asked a moment ago.
func (k *Keys) reload(ctx context.Context) {
	if last := k.lastLoad.Load(); last != nil && time.Since(*last) >= reloadEvery && k.lastLoad.CompareAndSwap(last, new(time.Now())) {
		k.tryLoad(ctx)
	}
}

// tryLoad is load for a store that can go on with the keys that it has.
func (k *Keys) tryLoad(ctx context.Context) {
	if k.opts.Source == nil {
		return
	}
	if err := k.load(ctx); err != nil && ctx.Err() == nil {
		k.opts.Logger.Warn("onceward: the keys could not be read again, so only the earlier ones are in use", "error", err.Error())
	}
}

// held returns nil for a key that the source has not given.
func (k *Keys) held(id keyID) *userKey {
	if set := k.loaded.Load(); set != nil {
		return set.byID[id]
	}
	return nil
}

func (k *Keys) heldIDs() []keyID {
	set := k.loaded.Load()
	if set == nil {
		return nil
	}
	return slices.SortedFunc(maps.Keys(set.byID), func(a, b keyID) int { return bytes.Compare(a[:], b[:]) })
}

// missing returns those of ids that are not held.
func (k *Keys) missing(ids []keyID) []keyID {
	return slices.DeleteFunc(slices.Clone(ids), func(id keyID) bool { return k.held(id) != nil })
}

func (k *Keys) lacking(ids ...keyID) error {
	given := "none"
	if held := k.heldIDs(); len(held) > 0 {
		given = "only " + describe(held)
	}
	return fmt.Errorf("%w: the store needs %s, and was given %s; name the right key file with --key-file or Options.Keys",
		driver.ErrKeyNeeded, describe(ids), given)
}

// Accept implements driver.Keys.
func (k *Keys) Accept(stored []byte) error {
	_, err := k.adopt(stored, k.adoptionCount())
	return err
}

func (k *Keys) adoptionCount() uint64 {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.adoptions
}

// adopt puts a keyring to use, unless a later one is, and returns the view that is then in use. before
// is the adoptionCount from before the keyring was read. A database that has gone back in time has a
// lower generation, and only that count tells it from a read that was overtaken.
func (k *Keys) adopt(stored []byte, before uint64) (*view, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	old := k.current.Load()
	if bytes.Equal(stored, old.stored) && (old.active != nil || !old.Encrypts()) {
		return old, nil
	}
	ring, err := parseKeyring(stored)
	if err != nil {
		return nil, err
	}
	if before != k.adoptions && ring.Generation <= old.ring.Generation {
		return old, nil
	}
	if missing := k.missing(ring.Status.needed()); len(missing) > 0 && !k.opts.AllowMissing {
		return nil, k.lacking(missing...)
	}
	next := &view{keys: k, stored: stored, ring: ring, writes: old.writes}
	if key := k.held(ring.Status.Active); key != nil {
		next.active = key.values
		if next.secrets, err = ring.decryptSecrets(key.values); err != nil {
			return nil, err
		}
	}
	if ring.Status.Active != old.ring.Status.Active {
		next.writes, k.earlier = newWrites(), append(k.earlier, old.writes)
	}
	k.current.Store(next)
	k.adoptions++
	return next, nil
}

// refresh reads the keyring, and puts it to use.
func (k *Keys) refresh(ctx context.Context) (*view, error) {
	before := k.adoptionCount()
	stored, err := k.storage.Keyring(ctx)
	if err != nil {
		return nil, fmt.Errorf("reading the keyring: %w", err)
	}
	v, err := k.adopt(stored, before)
	if errors.Is(err, driver.ErrKeyNeeded) {
		k.reload(ctx)
		return k.adopt(stored, before)
	}
	return v, err
}

// latest returns the view as of now, which other replicas may have changed.
func (k *Keys) latest(ctx context.Context) (*view, error) {
	if k.replicas == nil {
		return k.current.Load(), nil
	}
	return k.refresh(ctx)
}

// learn looks for a key that some value names, and that is not held or not listed.
func (k *Keys) learn(id keyID) (*view, error) {
	v, ctx := k.current.Load(), context.Background()
	if k.replicas == nil {
		return v, nil
	}
	if v.ring.Status.lists(id) {
		k.reload(ctx)
		return v, nil
	}
	return k.refresh(ctx)
}

// change stores the keyring that edit makes of a view's, and puts it to use. It fails with
// driver.ErrConflict if the view is stale. edit must not modify the slices that it finds.
func (k *Keys) change(ctx context.Context, from *view, edit func(*keyring, *secrets)) (*view, error) {
	ring, secrets := from.ring, from.secrets
	edit(&ring, &secrets)
	ring.Version = keyringVersion
	ring.Generation++
	if ring.Status.encrypts() {
		ring.encryptSecrets(k.held(ring.Status.Active).values, &secrets)
	}
	stored, before := must(json.Marshal(&ring)), k.adoptionCount()
	if err := k.storage.SwapKeyring(ctx, from.stored, stored); err != nil {
		return nil, fmt.Errorf("storing the keyring: %w", err)
	}
	return k.adopt(stored, before)
}

// update calls step with the stored keyring, again for as long as that changes under it.
func (k *Keys) update(ctx context.Context, step func(*view) error) error {
	for {
		v, err := k.refresh(ctx)
		if err == nil {
			err = step(v)
		}
		if !errors.Is(err, driver.ErrConflict) {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
	}
}

// Start ties the keys to an open driver. It fails if the store needs one that is not held.
func (k *Keys) Start(ctx context.Context, d driver.Driver) error {
	k.driver = d
	storage, encrypts := d.(driver.Encrypter)
	shared, isShared := d.(driver.Shared)
	reporter, reports := d.(driver.KeyReporter)
	if !encrypts || isShared && !reports {
		if k.opts.Source != nil {
			return fmt.Errorf("onceward: the store's driver cannot encrypt; leave Keys out: %w", errors.ErrUnsupported)
		}
		return nil
	}
	k.storage = storage
	if !isShared {
		return nil // the driver has called Accept
	}
	k.replicas = &replicas{shared: shared, reporter: reporter}
	return k.Follow(ctx)
}

// Cipher implements driver.Keys.
func (k *Keys) Cipher() driver.Cipher { return k.current.Load() }

// Hold implements driver.Keys.
func (k *Keys) Hold(ctx context.Context) (c driver.Cipher, release func(), err error) {
	if err := k.Ready(ctx); err != nil {
		return nil, nil, err
	}
	v := k.current.Load()
	if v.Encrypts() && v.active == nil {
		return nil, nil, k.lacking(v.ring.Status.Active)
	}
	if k.opts.Source == nil {
		return v, func() {}, nil // no rekey begins while it has its lease or its file
	}
	for {
		v = k.current.Load()
		v.writes.count.Add(1)
		if k.current.Load() == v {
			return v, v.writes.release, nil
		}
		v.writes.release()
	}
}

// drained reports whether every write that began before the active key became that has ended.
func (k *Keys) drained() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.earlier = slices.DeleteFunc(k.earlier, func(w *writes) bool { return w.count.Load() == 0 })
	return len(k.earlier) == 0
}

// Status is as onceward.Encryption.
type Status struct {
	Key                   string
	Needed                []string
	Plaintext, Unfinished bool
}

// Status returns how the store is encrypted. With an error, that is as it was last known.
func (k *Keys) Status(ctx context.Context) (Status, error) {
	var err error
	if k.opts.Source != nil || k.opts.AllowMissing {
		_, err = k.latest(ctx)
	}
	return k.current.Load().status(), err
}

func (v *view) status() Status {
	s := &v.ring.Status
	if !s.encrypts() {
		return Status{Plaintext: true, Unfinished: v.keys.opts.Source != nil}
	}
	return Status{Key: s.Active.String(), Needed: names(s.needed()), Plaintext: s.Plaintext, Unfinished: s.mixed() || s.Traces}
}
