package postgres

import (
	"encoding/binary"
	"testing"
	"time"

	"github.com/onceward/onceward/driver"
)

func (r replica) reservationsOf(keys ...string) []*driver.Swap {
	swaps := swapsOf(keys...)
	for _, s := range swaps {
		s.Row.State, s.Lease = driver.Running, r.backend.leases.current.Load().id
	}
	return swaps
}

// outcomesOf reserves keys, and returns the swaps that complete them.
func (d *database) outcomesOf(r replica, keys ...string) []*driver.Swap {
	reservations, outcomes := r.reservationsOf(keys...), swapsOf(keys...)
	r.backend.Swap(d.ctx, reservations...)
	for i, s := range reservations {
		d.applied(s)
		outcomes[i].From = s.Row.Revision
	}
	return outcomes
}

// applied checks that a swap succeeded, and that it was told its own row's revision.
func (d *database) applied(s *driver.Swap) {
	d.t.Helper()
	d.NoError(s.Err, s.Row.Key)
	d.Equal(1, d.count(`onceward.records WHERE key = $1 AND revision = $2 AND state = $3 AND data = $4 AND (lease IS NOT NULL) = (state = 1)`,
		[]byte(s.Row.Key), int64(s.Row.Revision), int16(s.Row.State), s.Row.Data), "%s has another swap's result", s.Row.Key)
}

func TestEachSwapInAPlainGroupGetsItsOwnResult(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	outcomes := d.outcomesOf(a, "b stale", "d ends", "f goes on", "a taken", "g guessed")[:3]
	outcomes[0].From++
	outcomes[2].Row.State = driver.Running
	reservations := a.reservationsOf("a taken", "c new", "e new", "g guessed")
	reservations[3].Guessed = true
	a.backend.flush([][]*driver.Swap{outcomes, reservations})

	for _, s := range []*driver.Swap{outcomes[1], outcomes[2], reservations[1], reservations[2]} {
		d.applied(s)
	}
	d.ErrorIs(reservations[3].Err, driver.ErrConflict)
	passedOver := []*driver.Swap{outcomes[0], reservations[0]}
	for _, s := range passedOver {
		d.ErrorIs(s.Err, errPassedOver)
	}
	a.backend.Swap(d.ctx, passedOver...)
	for _, s := range passedOver {
		d.ErrorIs(s.Err, driver.ErrConflict)
	}
}

func TestSwapsWithOneChecksumAreToldApart(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	d.outcomesOf(a, "taken")
	swaps := a.reservationsOf("new", "taken")
	for _, s := range swaps {
		// Any bytes that end with their own CRC have the same CRC.
		s.Row.Data = binary.LittleEndian.AppendUint32(s.Row.Data, uint32(checksum(&s.Row)))
	}
	d.Equal(checksum(&swaps[0].Row), checksum(&swaps[1].Row))
	a.backend.Swap(d.ctx, swaps...)
	d.ErrorIs(swaps[1].Err, driver.ErrConflict, "the work would have run")
	d.applied(swaps[0])
}

func TestAPlainGroupStartsNothingUnderALapsedLease(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	mixed := a.reservationsOf("held", "lapsed")
	mixed[1].Lease++
	a.backend.Swap(d.ctx, mixed...)
	d.applied(mixed[0])
	d.ErrorIs(mixed[1].Err, errLapsed, "the work would have run")

	swaps := a.reservationsOf("a", "b")
	d.lapse(a)
	a.backend.Swap(d.ctx, swaps...)
	d.ErrorIs(swaps[0].Err, errLapsed, "the work would have run")
	d.Equal(1, d.count(`onceward.records`))
}

func TestAPlainGroupWritesNothingOnAnotherServer(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	swaps := append(d.outcomesOf(a, "a"), a.reservationsOf("b")...)
	d.exec(`UPDATE onceward.timeline SET started = started - interval '1 hour'`)
	a.backend.flush([][]*driver.Swap{swaps})
	for _, s := range swaps {
		d.ErrorIs(s.Err, errPassedOver)
	}
}

func TestAPlainGroupKeepsItsRetentionThoughTheReplicaHasMissedTime(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	swaps, due := d.outcomesOf(a, "a", "b"), a.backend.Now().Add(time.Minute)
	swaps[0].Row.Due, swaps[1].Row.Due = due, due
	d.advance(time.Hour)
	a.backend.Swap(d.ctx, swaps...)
	d.Equal(2, d.count(`onceward.records WHERE state = 2 AND due > $1`, int64(due.Add(59*time.Minute))), "retention was cut short")
}

func TestAPlainGroupWhoseAnswerIsLostIsLookedUp(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a, relay := d.relayed(Options{})
	swaps := append(d.outcomesOf(a, "a"), a.reservationsOf("a taken", marker)...)
	d.outcomesOf(a, "a taken")
	caught, wait := relay.Catch(marker), background(func() error {
		a.backend.Swap(d.ctx, swaps...)
		return swaps[1].Err
	})
	link := <-caught
	link.Deliver()
	link.HangUp()
	d.ErrorIs(wait(), driver.ErrConflict)
	d.applied(swaps[0])
	d.applied(swaps[2])
}
