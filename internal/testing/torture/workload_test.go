package torture

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/clock"
	"github.com/onceward/onceward/internal/rig"
)

// planVariable turns the test binary into a service under load.
const planVariable = "ONCEWARD_TORTURE_PLAN"

// A plan is one life of that service.
type plan struct {
	Dir  string
	Mode mode
	Seed uint64
	// Keys is how many keys earlier lives have used.
	Keys int
	// Keyring has the encryption keys, and must be the ledger's.
	Keyring keyring
	Workers int
	// Steps is how many requests to make before shutting down, or zero for no end.
	Steps int
	// ChoreEvery is the number of requests between chores, or zero for no chores.
	ChoreEvery int
	// LoggedExpiry means that no row expires by range.
	LoggedExpiry bool
	// Watch adds callers that do nothing but ask after the newest keys.
	Watch bool
	// Faulty means that the disk may fail. The service then opens the store again.
	Faulty bool
	// WasFull means that the disk has reported a lack of room, or will.
	WasFull bool
	Kill    *ambush
}

// An ambush sends SIGKILL to the process, Delay after it first begins Phase with After
// requests made. Another process could not aim so finely.
type ambush struct {
	Phase string
	After int
	Delay time.Duration
}

// reach springs the ambush, if it waits here.
func (s *service) reach(phase string) {
	k := s.Kill
	if k == nil {
		return
	}
	// The phase may never come, as recovery does not after a clean shutdown.
	if steps := int(s.steps.Load()); steps >= k.After+200 || steps >= k.After && phase == k.Phase {
		s.doomed.Do(func() {
			self, _ := os.FindProcess(os.Getpid())
			go func() {
				for start := time.Now(); time.Since(start) < k.Delay; { // timers are too coarse
					runtime.Gosched()
				}
				_ = self.Kill()
			}()
		})
	}
}

func (p plan) environment() []string {
	text, _ := json.Marshal(p) // it is all numbers and strings
	return childEnvironment(planVariable + "=" + string(text))
}

func childEnvironment(setting string) []string {
	// Each of the C library's arenas takes address space, which one check limits.
	return append(os.Environ(), setting, "MALLOC_ARENA_MAX=1", "GORACE="+os.Getenv("GORACE")+" atexit_sleep_ms=0 halt_on_error=1")
}

type service struct {
	plan
	store       *onceward.Store
	file        *rig.File
	keys, steps atomic.Int64
	// addedKeys counts the encryption keys that rekeys have added to the plan's.
	addedKeys atomic.Int64
	// skipped is the time that the clock has jumped, to end a resumer's backoff.
	skipped atomic.Int64
	chore   sync.Mutex
	doomed  sync.Once
}

// serve is the child's main function.
func serve(text string) int {
	// strace counts calls by thread, so a lone worker's nth write is the same on each run.
	runtime.LockOSThread()
	s := &service{}
	if err := json.Unmarshal([]byte(text), &s.plan); err != nil {
		panic(err)
	}
	s.keys.Store(int64(s.Keys))
	if s.LoggedExpiry {
		minExpired = loggedExpiry
	}
	opts := s.Mode.options()
	opts.QuietPeriod, opts.Keys = time.Nanosecond, s.keySource()
	opts.Reconcilers = map[string]onceward.Reconciler{reconciledKind: reconcile, reconciledKind + "/*": reconcile}
	opts.Resumers = map[string]onceward.Resumer{reconciledKind: onceward.Resume(s.resume), operatedKind: onceward.Resume(s.resume)}
	for opens := 0; !s.done() && opens < 8; opens++ {
		if s.phase(phaseOpen, func() error { return s.open(opts) }) == nil {
			s.load(uint64(opens))
			_ = s.phase(phaseClose, func() error { return s.store.Shutdown(context.Background()) })
		}
	}
	return 0
}

// open is onceward.Open, which hands over its driver just before it recovers. Its background
// work is a chore, since few lives last as long as its timer takes.
func (s *service) open(opts onceward.Options) (err error) {
	defer say(event{Kind: end, Text: phaseRecover})
	system := clock.System()
	source := func() (time.Duration, time.Time) {
		monotonic, wall := system()
		skipped := time.Duration(s.skipped.Load())
		return monotonic + skipped, wall.Add(skipped)
	}
	s.store, s.file, err = rig.Open(filepath.Join(s.Dir, storeName), opts, tuning(source), func(file *rig.File) driver.Driver {
		if usage, err := file.Usage(context.Background()); err == nil && usage.Rows[driver.Running] > 0 {
			s.begin(phaseRecover)
		}
		return file
	})
	return err
}

func (s *service) begin(phase string) {
	say(event{Kind: begin, Text: phase})
	s.reach(phase)
}

func (s *service) done() bool { return s.Steps > 0 && s.steps.Load() >= int64(s.Steps) }

// say adds to the log with one write, which a pipe takes whole.
func say(e event) {
	if err := json.NewEncoder(os.Stdout).Encode(e); err != nil {
		panic(err) // the parent has gone
	}
}

// phase runs fn between the events that enclose it.
func (s *service) phase(name string, fn func() error) error {
	s.begin(name)
	err := fn()
	state := onceward.StateCompleted
	if s.expect(name, err); err != nil {
		state = onceward.StateFailed
	}
	say(event{Kind: end, Text: name, State: state})
	return err
}

// expect reports an error that is neither one of those allowed nor the disk's doing.
func (s *service) expect(key string, err error, allowed ...error) {
	for _, target := range allowed {
		if errors.Is(err, target) {
			return
		}
	}
	if err != nil && (!s.Faulty || errors.Is(err, onceward.ErrDamaged) || errors.Is(err, onceward.ErrLocked)) {
		say(event{Kind: wrong, Key: key, Text: err.Error()})
	}
}

// load makes requests until the plan is done or the store has failed.
func (s *service) load(stream uint64) {
	var workers, watchers sync.WaitGroup
	var over atomic.Bool
	if s.Watch {
		watchers.Go(func() { s.watch(s.findByKey, &over) })
		watchers.Go(func() { s.watch(s.findInList, &over) })
	}
	for i := 1; i < s.Workers; i++ {
		workers.Go(func() { s.work(stream<<16 | uint64(i)) })
	}
	s.work(stream << 16)
	workers.Wait()
	over.Store(true)
	watchers.Wait()
}

func (s *service) work(stream uint64) {
	rng := rand.New(rand.NewPCG(s.Seed, stream))
	// A few more requests meet a store that has failed, before it is opened again.
	for patience := 3; patience > 0 && !s.done(); {
		step := int(s.steps.Add(1))
		s.reach(anyMoment)
		s.request(rng, s.nextKey(rng))
		if s.ChoreEvery > 0 && step%s.ChoreEvery == 0 && s.chore.TryLock() {
			s.doChore(rng, int(s.Seed%1000)+step/s.ChoreEvery)
			s.chore.Unlock()
		}
		if s.Faulty && s.store.Health(context.Background()) != nil {
			patience--
		}
	}
}

// nextKey favours new keys and those just before them, so that callers collide.
func (s *service) nextKey(rng *rand.Rand) string {
	switch n, roll := s.keys.Load(), rng.IntN(10); {
	case roll < 4:
		return keyName(s.keys.Add(1))
	case roll < 8:
		return keyName(max(n-rng.Int64N(8), 0))
	default:
		return keyName(rng.Int64N(n + 1))
	}
}

// A key's class says how its work is run.
const (
	classPlain  = "do"
	classMarked = "marked" // declares a point of no return
	classLeased = "leased" // by hand, on a lease that often ends first
	classBrief  = "brief"  // soon overdue, and soon expired
	classTx     = "tx"     // its effect is in the file, and commits with the record
	classSteps  = "steps"  // its effects are in steps, and most have a resumer
)

var classes = []string{classPlain, classLeased, classBrief, classMarked, classTx, classBrief, classLeased, classSteps}

func keyName(n int64) string { return fmt.Sprintf("%s-%d", classes[n%int64(len(classes))], n) }

func classOf(key string) string {
	class, _, _ := strings.Cut(key, "-")
	return class
}

func scopeOf(key string) string { return fmt.Sprintf("%s/%d", classOf(key), hash(key)%3) }

const (
	// reconciledKind has a reconciler. The other kinds wait for the operator.
	reconciledKind = "reconciled"
	operatedKind   = "operated"
	noteName       = "step"
	briefTTL       = time.Millisecond
)

func requestFor(key string) onceward.Request {
	req := onceward.Request{Scope: scopeOf(key), Key: key, Fingerprint: onceward.FingerprintBytes([]byte(key))}
	if hash(key)%4 != 0 {
		req.Kind = reconciledKind
	}
	switch classOf(key) {
	case classMarked:
		req.MarksNoReturn = true
	case classLeased:
		req.Timeout = time.Millisecond
	case classTx:
		req.Kind, req.MarksNoReturn = "", true // a crash before its commit leaves no effect
	case classSteps:
		req.Kind, req.InSteps, req.Input = cmp.Or(req.Kind, operatedKind), true, inputOf(key)
	case classBrief:
		req.TTL, req.Timeout = briefTTL, time.Microsecond
	}
	return req
}

// acknowledge logs an outcome that the store has reported, unless it is soon to expire.
func acknowledge(key string, r run, state onceward.State) {
	if classOf(key) != classBrief {
		say(event{Kind: outcome, Key: key, Run: r, State: state})
	}
}

func (s *service) acknowledgeRecord(rec *onceward.Record) {
	if err := sound(rec, s.WasFull); err != nil {
		say(event{Kind: wrong, Key: rec.Key, Text: err.Error()})
	}
	for _, step := range rec.Steps {
		if isFinal(step.State) {
			say(event{Kind: outcome, Key: rec.Key, Step: step.Name, Run: run{step.ID, step.Attempt}, State: step.State})
		}
	}
	if isFinal(rec.State) {
		acknowledge(rec.Key, lastRun(rec), rec.State)
	}
}

// allow logs a permit if an ending lets the key run again: a release, or any
// outcome whose retention is about to pass.
func allow(key string, r run, state onceward.State) {
	if state == onceward.StateRetryable || classOf(key) == classBrief && state != onceward.StateUnknown {
		say(event{Kind: permit, Key: key, Run: r})
	}
}

// verdictOn stands for somebody who knows. Most runs it lets be repeated.
func verdictOn(rec *onceward.Record) onceward.Verdict {
	r := lastRun(rec)
	v := onceward.Verdict{State: onceward.StateRetryable, Reason: r.failure()}
	switch (hash(rec.Key) + uint64(r.Attempt)) % 5 {
	case 0:
		v.State, v.Response.Body = onceward.StateCompleted, r.body(rec.Key)
	case 1:
		v.State = onceward.StateFailed
	}
	allow(rec.Key, r, v.State)
	return v
}

func reconcile(_ context.Context, rec *onceward.Record) (onceward.Verdict, error) {
	if rec.Step != nil {
		return verdictOnStep(rec.Key, *rec.Step), nil
	}
	return verdictOn(rec), nil
}

func (s *service) doChore(rng *rand.Rand, n int) {
	ctx := context.Background()
	switch n % 4 {
	case 0:
		s.leaveRowsDue(rng)
		_ = s.phase(phaseSweep, func() error {
			_, err := s.store.Sweep(ctx)
			return err
		})
	case 1:
		_ = s.phase(phaseBackup, func() error {
			path := filepath.Join(s.Dir, backupName)
			_ = os.Remove(path) // Backup refuses one that stays
			return s.store.Backup(ctx, path, nil)
		})
	case 2:
		if s.Keyring.encrypts() && n%12 != 2 { // a rekey ends with a compaction
			s.rekey(ctx)
			return
		}
		// Once the copy has begun, one request goes into the file, and another stays in the journal.
		meanwhile := sync.OnceFunc(func() {
			s.request(rng, keyName(s.keys.Add(1)))
			_, err := s.file.Check(ctx, nil) // for its checkpoint
			s.expect("check", err)
			s.request(rng, keyName(s.keys.Add(1)))
		})
		_ = s.phase(phaseCompact, func() error { return s.store.Compact(ctx, func(_, _ int64) { meanwhile() }) })
	case 3:
		s.resolveSome(ctx)
		s.resumeSome(ctx)
	}
}

// leaveRowsDue gives a sweep something to drop by range, which takes only rows that are in the file.
func (s *service) leaveRowsDue(rng *rand.Rand) {
	if minExpired == loggedExpiry {
		return
	}
	for range 3 {
		s.request(rng, fmt.Sprintf("%s-again%d", classBrief, rng.IntN(16)))
	}
	s.expect("check", check(s.store)) // moves the journal into the file
	time.Sleep(briefTTL)
}

// resolveSome is the operator.
func (s *service) resolveSome(ctx context.Context) {
	left := 4
	for rec, err := range s.store.List(ctx, onceward.Filter{State: onceward.StateUnknown}) {
		if s.expect("list", err); err != nil || left == 0 {
			return
		}
		left--
		r := onceward.Resolution{Scope: rec.Scope, Key: rec.Key, Revision: rec.Revision}
		if i := slices.IndexFunc(rec.Steps, func(s onceward.StepRecord) bool { return s.State == onceward.StateUnknown }); i >= 0 {
			r.Step, r.Verdict = rec.Steps[i].Name, verdictOnStep(rec.Key, rec.Steps[i])
		} else {
			r.Verdict = verdictOn(rec)
		}
		resolved, err := s.store.Resolve(ctx, r)
		if s.expect(rec.Key, err, onceward.ErrChanged, onceward.ErrInProgress, onceward.ErrNotFound); err == nil {
			s.acknowledgeRecord(resolved)
		}
	}
}

// watch acknowledges each version of the newest key's record that find shows it. It asks less
// often the longer the workers stall, so that a slow disk costs no processor time.
func (s *service) watch(find func(key string) *onceward.Record, over *atomic.Bool) {
	var (
		last     onceward.Record
		steps    int64
		progress = time.Now()
	)
	for !over.Load() {
		if rec := find(keyName(s.keys.Load())); rec != nil && (rec.Key != last.Key || rec.Revision != last.Revision) {
			last = *rec
			s.acknowledgeRecord(rec)
		}
		if now := s.steps.Load(); now != steps {
			steps, progress = now, time.Now()
		}
		time.Sleep(max(200*time.Microsecond, time.Since(progress)/4))
	}
}

func (s *service) findByKey(key string) *onceward.Record {
	rec, err := s.store.Get(context.Background(), scopeOf(key), key)
	if s.expect(key, err, onceward.ErrNotFound); err != nil {
		return nil
	}
	return rec
}

func (s *service) findInList(key string) *onceward.Record {
	for rec, err := range s.store.List(context.Background(), onceward.Filter{Scope: scopeOf(key)}) {
		if s.expect(key, err); err == nil && rec.Key == key {
			return rec
		}
	}
	return nil
}
