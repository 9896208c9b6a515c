package driver

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/hex"
	"iter"
	"math"
	"math/rand/v2"
	"sync/atomic"
	"time"
)

// Auditor is a Driver that keeps an audit trail. It obeys Swap.Audit, and writes each entry in
// the same commit as the effect that it tells of. It gives an entry that has no Identity the
// one that it observes.
type Auditor interface {
	// Audit returns some entries. If more is true, the last of them is sound, and the rest follow it.
	Audit(ctx context.Context, q AuditQuery) (page []AuditEntry, more bool, err error)
	// AddAudit stores those entries of another store that it lacks.
	AddAudit(ctx context.Context, entries []AuditEntry) error
	// DropAudit deletes entries. If why is not nil, it is written with them, and they add to its Count.
	DropAudit(ctx context.Context, ids []AuditID, why *AuditEntry) error
}

// The actions of an audit trail. The names are part of the stored format.
const (
	AuditVerdict     = "verdict"
	AuditAmend       = "amend"
	AuditPurge       = "purge"
	AuditRestore     = "restore"
	AuditFailover    = "failover"
	AuditAcceptGap   = "accept_gap"
	AuditRepair      = "repair"
	AuditOutboxRetry = "outbox_retry"
	AuditOutboxDrop  = "outbox_drop"
)

// AuditActions returns them all.
func AuditActions() []string {
	return []string{AuditVerdict, AuditAmend, AuditPurge, AuditRestore, AuditFailover, AuditAcceptGap, AuditRepair, AuditOutboxRetry, AuditOutboxDrop}
}

// AuditID names an entry in every store that has it, and orders entries by its bytes. It is
// the wall time in Unix nanoseconds, and then a number that is never zero.
type AuditID [16]byte

// AuditBound returns an ID that no entry has, which comes just before those of time t.
func AuditBound(t time.Time) (id AuditID) {
	// Sub stops at the longest duration, where UnixNano would overflow. The zero ID is no bound.
	binary.BigEndian.PutUint64(id[:], uint64(max(t.Sub(time.Unix(0, 0)), 1)))
	return id
}

// Time returns when the entry was made.
func (id AuditID) Time() time.Time { return time.Unix(0, int64(binary.BigEndian.Uint64(id[:]))) }

// Compare orders IDs as a trail does.
func (id AuditID) Compare(other AuditID) int { return bytes.Compare(id[:], other[:]) }

func (id AuditID) String() string { return hex.EncodeToString(id[:]) }

// ParseAuditID reverses String.
func ParseAuditID(text string) (id AuditID, ok bool) {
	b, err := hex.DecodeString(text)
	copy(id[:], b)
	return id, err == nil && len(b) == len(id) && id != AuditID{}
}

// DamagedAuditEntry returns the damage of an entry that cannot be read.
func DamagedAuditEntry(id AuditID) Damage {
	return Damage{What: "audit entry " + id.String() + " fails its checksum", Lost: true}
}

// AuditEntry is an entry of the trail. See onceward.AuditEntry.
type AuditEntry struct {
	ID AuditID
	// Since is the store time from which its retention counts.
	Since Time
	Count int64

	Action, By, Identity                string
	Scope, Key, Kind, Step, OperationID string
	State                               State
	Reason, Detail                      string
	// Ciphertext is set only in an entry as [AuditEntry.Encrypt] returns it.
	Ciphertext string

	// Damage is set if the entry cannot be read. Only ID is then known, if that.
	Damage error
}

// An ID's number keeps the entries that one process makes at one moment in order. It starts
// at random, so that those of two processes differ.
var (
	firstAuditNumber = rand.Uint64N(math.MaxInt64)
	auditEntriesMade atomic.Uint64
)

// NewAuditEntry returns an entry for an action that the context's [Actor] takes at a store time.
func NewAuditEntry(ctx context.Context, action string, epoch time.Time, now Time) *AuditEntry {
	actor := ActorOf(ctx)
	e := &AuditEntry{ID: AuditBound(epoch.Add(time.Duration(now))), Since: now, Action: action, By: actor.Name, Identity: actor.Identity}
	binary.BigEndian.PutUint64(e.ID[8:], firstAuditNumber+auditEntriesMade.Add(1))
	return e
}

// texts is in the order of the stored format.
func (e *AuditEntry) texts() []*string {
	return []*string{&e.Action, &e.By, &e.Identity, &e.Scope, &e.Key, &e.Kind, &e.Step, &e.OperationID, &e.Reason, &e.Detail}
}

// Data returns all but ID, Since and Count as bytes: the state, each text after its length, and the ciphertext.
func (e *AuditEntry) Data() []byte {
	data := []byte{byte(e.State)}
	for _, text := range e.texts() {
		data = append(binary.AppendUvarint(data, uint64(len(*text))), *text...)
	}
	return append(data, e.Ciphertext...)
}

// SetData reverses Data, and reports whether it could.
func (e *AuditEntry) SetData(data []byte) bool {
	if len(data) == 0 || State(data[0]) > Unknown {
		return false
	}
	e.State, data = State(data[0]), data[1:]
	for _, text := range e.texts() {
		length, n := binary.Uvarint(data)
		if n <= 0 || length > uint64(len(data)-n) {
			return false
		}
		end := n + int(length)
		*text, data = string(data[n:end]), data[end:]
	}
	e.Ciphertext = string(data)
	return true
}

// AuditQuery asks for the entries between two IDs, neither of which is included. A zero ID is no bound.
type AuditQuery struct {
	After, Before AuditID
	NewestFirst   bool
	// Limit is how many entries a page should have.
	Limit int
}

// AuditEntries yields every entry that a query asks for, a page at a time. An error ends it.
// The pages start small, because the sweeper and many readers want only the first entries.
func AuditEntries(ctx context.Context, a Auditor, q AuditQuery) iter.Seq2[AuditEntry, error] {
	return func(yield func(AuditEntry, error) bool) {
		q := q
		for q.Limit = 2; ; q.Limit = min(16*q.Limit, PageRows) {
			page, more, err := a.Audit(ctx, q)
			if err != nil {
				yield(AuditEntry{}, err)
				return
			}
			for _, e := range page {
				if !yield(e, nil) {
					return
				}
			}
			if !more {
				return
			}
			if last := page[len(page)-1].ID; q.NewestFirst {
				q.Before = last
			} else {
				q.After = last
			}
		}
	}
}

// Actor is who acts on a store. See onceward.Actor.
type Actor struct{ Name, Identity string }

type actorKey struct{}

// WithActor returns a context whose actions are put down to actor.
func WithActor(ctx context.Context, actor Actor) context.Context {
	return context.WithValue(ctx, actorKey{}, actor)
}

// ActorOf returns what [WithActor] was given, or the zero Actor.
func ActorOf(ctx context.Context) Actor {
	actor, _ := ctx.Value(actorKey{}).(Actor)
	return actor
}
