package onceward

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/onceward/onceward/driver"
)

// The longest scope and key, in bytes.
const (
	MaxScopeBytes = driver.MaxScopeBytes
	MaxKeyBytes   = driver.MaxKeyBytes
)

// The largest Request.Input and Request.Label, in bytes.
const (
	MaxInputBytes = 1 << 20
	MaxLabelBytes = 1024
)

// Forever is a retention that never ends.
const Forever time.Duration = math.MaxInt64

const (
	maxNameBytes = 255 // a kind, an operation ID, a note's name, who resolved a record
	maxNotes     = 64
	maxNoteBytes = 4096

	// maxClockLead is how far in the future a new request's FirstSent may be.
	maxClockLead = day
	// maxTransit is how much older a request may be when it arrives than its sender said.
	maxTransit = time.Minute
)

// Request names one operation. Every retry of it has the same Scope, Key, Kind
// and Fingerprint.
type Request struct {
	// Scope is whose key it is: a tenant or an account. [JoinScope] makes one of
	// several parts. Scope and Key are opaque, and must not be empty.
	Scope, Key string
	// Kind names the work, such as "charge". It chooses the reconciler, and keeps
	// two operations from sharing a key. It may be empty.
	Kind string
	// Fingerprint stands for what was asked. It is required: use [NoFingerprint]
	// to go without.
	Fingerprint Fingerprint
	// Destination is where the request was sent, such as a host's name, if that is known.
	// Two requests that name different ones are a mismatch, even under IgnoreMismatch; one
	// that names none matches any. Only a digest is stored.
	Destination string
	// Label tells an operator what the request was, such as "POST /orders/{id}". It is
	// kept until the record is final, and is not compared.
	Label string
	// Input is what a [Resumer] needs to finish the work without its client. It is kept until
	// the record is final, and until then the record does not expire. The first one counts,
	// but under IgnoreMismatch another request's takes its place until the work has made progress.
	Input []byte

	// FirstSent is when the request was first sent, by the sender's clock, and must be the same on
	// every retry. With it, a retry that comes after its record has gone gets [ErrTooOld], and one
	// whose record a restore or a failover may have lost becomes unknown. Without it, both run again.
	FirstSent time.Time
	// Age, if set, takes the place of FirstSent: it is how long ago that was. A sender that
	// measures it with a monotonic clock needs no wall clock.
	Age time.Duration

	// TTL is how long the outcome is kept once it is known. Only the first
	// request's retentions count. The default is Options.TTL.
	TTL time.Duration
	// ReferenceTTL, if longer than TTL, is how long a reference to the outcome is
	// kept, so that a late retry gets [ErrResponseGone] and not a second run.
	ReferenceTTL time.Duration
	// UnknownTTL is how long the record is kept if it becomes unknown, though never
	// less than the other two. The default is Options.UnknownTTL: until its verdict.
	UnknownTTL time.Duration

	// Timeout is the time limit of work under [Do] and [Store.Run], and the lease of
	// a claim taken by hand. The default is Options.WorkTimeout.
	Timeout time.Duration
	// Wait is how long to wait for a running duplicate before giving up with
	// [ErrInProgress]. The default is not to wait.
	Wait time.Duration

	// IgnoreMismatch treats the request as a retry whatever its Kind and Fingerprint.
	IgnoreMismatch bool
	// AdoptsKindless takes a stored record that has no kind for one of this request's kind,
	// so that work can be given a kind while its records are live. It is safe if the
	// Fingerprint alone tells one kind of work from another.
	AdoptsKindless bool
	// DerivedKey says that Key was made from the request, so that its sender cannot choose
	// another. After the retention the same request is then a new one, even if the record is
	// unknown. That record stays listed, with "#" and a number after its key.
	DerivedKey bool
	// MarksNoReturn declares that the work has no effect until it has called
	// [Claim.MarkNoReturn]. A failure or crash before that leaves the record
	// retryable and not unknown.
	MarksNoReturn bool
	// InSteps declares that every effect of the work is inside a [Step]. A failure or crash
	// between steps leaves the record retryable, and the next attempt resumes there.
	InSteps bool

	// Reconciler is for packages that bring their own, such as oncesql. It names the one from
	// [Store.AddReconciler] that judges this attempt, in place of the Kind's. After a space it may
	// go on with text for that reconciler. The work has no effect but those that it can look up.
	Reconciler string

	// OperationID, if set, replaces the random one of a new record. One derived
	// from your own data is still the same after the file is lost or restored.
	OperationID string
	// Notes are written with the reservation. An earlier attempt's notes of the
	// same names stay as they are.
	Notes map[string]string

	// OwnerLock is for work that runs in another process than the store's, as under 'onceward run'.
	// That process holds an exclusive flock, or LockFileEx, on a new file named as the store's with
	// ".run-" and OwnerLock added, which is 26 characters of [crypto/rand.Text]. The attempt then
	// runs for as long as the lock is held, whether or not the store is open, and [Store.Reclaim]
	// gives its claim again. Only [Store.Reserve] on a file takes it.
	OwnerLock string

	// Replaces, if set, is the Revision of a completed or failed record under this key that
	// is known to stand for no work, such as a redirect. The request is then a new one and
	// takes its place. A record at any other revision answers as usual.
	Replaces uint64
	// AwaitMemory, if set, is called once before a record of over 64 KiB is read, with its
	// size. It may block, so that a caller can bound how many are in memory together. Its
	// error refuses the request.
	AwaitMemory func(ctx context.Context, size int) error

	// shape is set by Do: see record.shape.
	shape string
	// resumes is set for a resumer: the attempt begins only on the record with this revision.
	resumes uint64
	// sent is FirstSent or Age in store time, and restored is Store.restored when the request was last judged.
	sent, restored driver.Time
}

func (r *Request) hasAge() bool { return r.Age > 0 || !r.FirstSent.IsZero() }

// locate finds when the request was first sent, in the time of a store whose zero was at epoch.
func (r *Request) locate(now driver.Time, epoch time.Time) {
	const century = 100 * 365 * day // beyond any retention but Forever, and far from overflow
	age := r.Age
	if age == 0 {
		age = epoch.Add(time.Duration(now)).Sub(r.FirstSent)
	}
	r.sent = now - driver.Time(min(max(age, -century), century))
}

// checkAge returns why the lack of a record does not show that the request is new, or nil.
func (r *Request) checkAge(now driver.Time) error {
	if !r.hasAge() {
		return nil
	}
	age, retention := now.Sub(r.sent), max(r.TTL, r.ReferenceTTL)
	if r.Age > 0 {
		retention -= min(retention/100, maxTransit)
	}
	switch {
	case age >= retention:
		return fmt.Errorf("%w: it was first sent %v ago, and outcomes are kept for %v; find out whether it took effect before you send it as a new request",
			ErrTooOld, age.Round(time.Second), max(r.TTL, r.ReferenceTTL))
	case age < -maxClockLead:
		return invalid("the request says that it was first sent %v from now; set the clock of its sender, or of this machine", (-age).Round(time.Second))
	case r.restored != 0 && r.sent <= r.restored:
		return errForgotten
	}
	return nil
}

// referenceTTL returns ReferenceTTL, lengthened if the sender's clock is ahead. The record then
// lasts until its retries are too old.
func (r *Request) referenceTTL(now driver.Time) time.Duration {
	if !r.hasAge() || r.sent <= now {
		return r.ReferenceTTL
	}
	return r.sent.Add(max(r.TTL, r.ReferenceTTL)).Sub(now)
}

func (r *Request) id() driver.ID { return driver.ID{Scope: r.Scope, Key: r.Key} }

// destinationDigest returns a positive number, or zero if the request names no destination.
func (r *Request) destinationDigest() int64 {
	if r.Destination == "" {
		return 0
	}
	sum := sha256.Sum256([]byte(r.Destination))
	return int64(binary.BigEndian.Uint64(sum[:])>>1 | 1)
}

// Validate returns the [ErrInvalid] that a store would refuse the request with, or nil.
func (r Request) Validate() error { return r.prepare(&Options{}) }

// prepare checks the request and fills in its defaults.
func (r *Request) prepare(opts *Options) error {
	if err := checkID(r.id()); err != nil {
		return err
	}
	if r.Fingerprint.isZero() {
		return invalid("Fingerprint is not set; use FingerprintBytes or the like, or NoFingerprint to go without")
	}
	return errors.Join(
		checkSize("Kind", r.Kind, maxNameBytes),
		checkSize("Reconciler", r.Reconciler, maxNameBytes),
		checkSize("OperationID", r.OperationID, maxNameBytes),
		checkSize("Label", r.Label, MaxLabelBytes),
		checkSize("Input", r.Input, MaxInputBytes),
		checkNotes(r.Notes),
		orDefault("Age", &r.Age, 0),
		orDefault("TTL", &r.TTL, opts.TTL),
		orDefault("ReferenceTTL", &r.ReferenceTTL, 0),
		orDefault("UnknownTTL", &r.UnknownTTL, opts.UnknownTTL),
		orDefault("Timeout", &r.Timeout, opts.WorkTimeout),
		orDefault("Wait", &r.Wait, 0),
	)
}

// orDefault refuses a negative setting, and replaces a zero one.
func orDefault[T time.Duration | int | int64](name string, setting *T, fallback T) error {
	if *setting < 0 {
		return invalid("%s is negative (%v); leave it zero for the default", name, *setting)
	}
	*setting = cmp.Or(*setting, fallback)
	return nil
}

func checkID(id driver.ID) error {
	switch {
	case id.Scope == "":
		return invalid("Scope is empty; name the tenant or account, or use one fixed scope for everybody")
	case id.Scope == archiveScope:
		return invalid("the scope %q is the store's own; choose another", id.Scope)
	case id.Key == "":
		return invalid("Key is empty; give each operation a key of its own")
	}
	return errors.Join(checkSize("Scope", id.Scope, MaxScopeBytes), checkSize("Key", id.Key, MaxKeyBytes))
}

func checkSize[T string | []byte](name string, value T, limit int) error {
	if len(value) > limit {
		return invalid("%s has %d bytes, and the limit is %d; shorten it or use a digest", name, len(value), limit)
	}
	return nil
}

func checkNotes(notes map[string]string) error {
	if len(notes) > maxNotes {
		return invalid("the record would have %d notes, and the limit is %d; reuse a name", len(notes), maxNotes)
	}
	for name, value := range notes {
		if name == "" {
			return invalid("a note's name is empty")
		}
		if err := errors.Join(checkSize("a note's name", name, maxNameBytes), checkSize("a note's value", value, maxNoteBytes)); err != nil {
			return err
		}
	}
	return nil
}

// Response is an outcome as it is stored and replayed. Work that is not HTTP may
// use Body alone. An http.Header can be assigned to Header and Trailer.
type Response struct {
	Status  int
	Header  map[string][]string
	Body    []byte
	Trailer map[string][]string
}

const (
	// maxHeaderBytes bounds the header and trailer together, as net/http does a request's.
	maxHeaderBytes   = 1 << 20
	maxLocationBytes = 8 << 10
)

func (r *Response) empty() bool {
	return r.Status == 0 && len(r.Header) == 0 && len(r.Body) == 0 && len(r.Trailer) == 0
}

func (r *Response) clone() Response {
	fields := func(from map[string][]string) map[string][]string {
		to := maps.Clone(from)
		for name, values := range to {
			to[name] = slices.Clone(values)
		}
		return to
	}
	return Response{Status: r.Status, Header: fields(r.Header), Body: slices.Clone(r.Body), Trailer: fields(r.Trailer)}
}

// fits reports whether the response may be stored whole.
func (r *Response) fits(maxBody int) bool {
	size := 0
	for _, fields := range [...]map[string][]string{r.Header, r.Trailer} {
		for name, values := range fields {
			size += len(name) + 1
			for _, v := range values {
				size += len(v) + 1
			}
		}
	}
	return size <= maxHeaderBytes && len(r.Body) <= maxBody
}

// reference returns what outlives the response: its status and where the result is.
func (r *Response) reference() Response {
	ref := Response{Status: r.Status}
	for name, values := range r.Header {
		if strings.EqualFold(name, "Location") && len(values) > 0 && len(values[0]) <= maxLocationBytes {
			ref.Header = map[string][]string{"Location": {values[0]}}
		}
	}
	return ref
}
