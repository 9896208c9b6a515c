package onceward_test

// The behaviour suite has what holds of the audit trail on every driver. This is what concerns files.

import (
	"bufio"
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/outbox"
)

// judge leaves a key unknown, and then gives it a verdict.
func judge(ctx context.Context, s *onceward.Store, key string) error {
	req := benchRequest(key)
	claim, _, err := s.Reserve(ctx, req)
	if err != nil {
		return err
	}
	if err := claim.Abandon(ctx, onceward.Response{}, nil); err != nil {
		return err
	}
	verdict := onceward.Verdict{State: onceward.StateCompleted, Response: onceward.Response{Body: []byte("a secret")}, Reason: "why " + key}
	_, err = s.Resolve(ctx, onceward.Resolution{Scope: req.Scope, Key: key, Verdict: verdict})
	return err
}

func trail(t *testing.T, s *onceward.Store) (entries []onceward.AuditEntry) {
	t.Helper()
	for e, err := range s.Audit(t.Context(), onceward.AuditFilter{}) {
		require.NoError(t, err)
		entries = append(entries, e)
	}
	return entries
}

// story has the action of each entry, and its key if it has one.
func story(t *testing.T, s *onceward.Store) (lines []string) {
	t.Helper()
	for _, e := range trail(t, s) {
		lines = append(lines, string(e.Action)+":"+e.Key)
	}
	return lines
}

func TestTheTrailSurvivesCompactionBackupAndCopyAndHoldsNoResponse(t *testing.T) {
	needsReplace(t)
	withAndWithoutJournal(t, func(t *testing.T, opts onceward.Options) {
		ctx, path, backup := t.Context(), tempPath(t), tempPath(t)
		s := openAt(t, path, opts)
		require.NoError(t, judge(ctx, s, "k"))
		_, err := s.Purge(ctx, onceward.Filter{State: onceward.StateCompleted})
		require.NoError(t, err)
		want := trail(t, s)
		require.Equal(t, []string{"verdict:k", "purge:"}, story(t, s))

		require.NoError(t, s.Backup(ctx, backup, nil))
		require.Equal(t, want, trail(t, openAt(t, backup, opts)))
		require.NoError(t, s.Compact(ctx, nil))
		require.Equal(t, want, trail(t, s))
		to := openStore(t, opts)
		for range 2 {
			_, err = onceward.Copy(ctx, s, to, func(onceward.Copied) error { return nil })
			require.NoError(t, err)
			require.Equal(t, want, trail(t, to))
		}

		require.NoError(t, s.Close())
		file, err := os.ReadFile(path)
		require.NoError(t, err)
		require.Contains(t, string(file), "why k")
		require.NotContains(t, string(file), "a secret")
	})
}

func TestARestoreKeepsTheEntriesSinceTheBackupAndAddsItsOwn(t *testing.T) {
	withAndWithoutJournal(t, func(t *testing.T, opts onceward.Options) {
		ctx, backup := t.Context(), tempPath(t)
		live := tempPath(t)
		s := openAt(t, live, opts)
		require.NoError(t, judge(ctx, s, "before"))
		stockData(t, s, 0, 40)
		require.NoError(t, s.Backup(ctx, backup, nil))
		require.NoError(t, judge(ctx, s, "after"))
		crashed, ruined := imageOf(t, live).write(t, tempPath(t)), tempPath(t)
		require.NoError(t, os.WriteFile(ruined, []byte("no database"), 0o600))
		require.NoError(t, s.Close())
		spoilRoot("lanes")(t, live)

		for path, want := range map[string]struct {
			story  []string
			detail string
		}{
			crashed:     {[]string{"verdict:before", "verdict:after", "restore:", "accept_gap:"}, "their effects are undone"},
			live:        {[]string{"verdict:before", "verdict:after", "restore:", "accept_gap:"}, "may be missing"},
			ruined:      {[]string{"verdict:before", "restore:", "accept_gap:"}, "may be missing"},
			tempPath(t): {[]string{"verdict:before", "restore:", "accept_gap:"}, "lacks all work since"},
		} {
			_, err := onceward.Restore(onceward.WithActor(ctx, onceward.Actor{Name: "carol"}), backup, path, onceward.RestoreOptions{Logger: quietly(opts).Logger})
			require.NoError(t, err)
			restored := openAt(t, path, opts)
			require.Equal(t, want.story, story(t, restored))
			last := trail(t, restored)[len(want.story)-2:]
			require.Contains(t, last[0].Detail, want.detail)
			require.Equal(t, []string{"carol", "carol"}, []string{last[0].By, last[1].By})
		}
	})
}

func TestAVerdictOnWhatWasSeenBeforeARestoreIsRefused(t *testing.T) {
	withAndWithoutJournal(t, func(t *testing.T, opts onceward.Options) {
		ctx, live, backup := t.Context(), tempPath(t), tempPath(t)
		s := openAt(t, live, opts)
		rerun := onceward.Resolution{Scope: "acme", Key: "k", Verdict: onceward.Verdict{State: onceward.StateRetryable, Reason: "never sent"}}
		abandon := func() uint64 {
			claim, _, err := s.Reserve(ctx, onceward.Request{Scope: "acme", Key: "k", Fingerprint: onceward.NoFingerprint})
			require.NoError(t, err)
			require.NoError(t, claim.Abandon(ctx, onceward.Response{}, errors.New("timed out")))
			rec, err := s.Get(ctx, "acme", "k")
			require.NoError(t, err)
			return rec.Revision
		}
		abandon()
		require.NoError(t, s.Backup(ctx, backup, nil))
		_, err := s.Resolve(ctx, rerun)
		require.NoError(t, err)
		seen := abandon()
		require.NoError(t, s.Close())

		_, err = onceward.Restore(ctx, backup, live, onceward.RestoreOptions{Logger: quietly(opts).Logger})
		require.NoError(t, err)
		s = openAt(t, live, opts)
		for rerun.Revision = 1; rerun.Revision <= seen; rerun.Revision++ {
			_, err := s.Resolve(ctx, rerun)
			require.ErrorIs(t, err, onceward.ErrChanged)
		}
	})
}

func TestRepairKeepsTheSoundEntriesAndAddsItsOwn(t *testing.T) {
	needsReplace(t)
	t.Parallel()
	removeSecond := func(t *testing.T, path string) {
		editBolt(t, path, func(tx *bbolt.Tx) error {
			c := tx.Bucket([]byte("audit")).Cursor()
			c.First() // the chain's head
			c.Next()
			c.Next()
			return c.Delete()
		})
	}
	spoilSecond := func(t *testing.T, path string) { spoil(t, path, "why b", 0) }
	for name, harm := range map[string]func(*testing.T, string){"removed": removeSecond, "spoilt": spoilSecond} {
		t.Run(name, func(t *testing.T) {
			ctx, path := t.Context(), tempPath(t)
			s := openAt(t, path, onceward.Options{})
			require.NoError(t, errors.Join(judge(ctx, s, "a"), judge(ctx, s, "b"), judge(ctx, s, "c")))
			_, err := s.Purge(ctx, onceward.Filter{State: onceward.StateCompleted})
			require.NoError(t, errors.Join(err, s.Compact(ctx, nil), s.Close()))
			harm(t, path)

			s = openAt(t, path, onceward.Options{})
			for _, newestFirst := range []bool{false, true} {
				var keys []string
				for e, err := range s.Audit(ctx, onceward.AuditFilter{Action: onceward.AuditVerdict, NewestFirst: newestFirst}) {
					if errors.Is(err, onceward.ErrDamaged) {
						e.Key = "damage"
					}
					keys = append(keys, e.Key)
				}
				if newestFirst {
					slices.Reverse(keys)
				}
				require.Equal(t, []string{"a", "damage", "c"}, keys)
			}
			found := findDamage(t, s)
			require.Len(t, found, 1)
			require.Contains(t, found[0].What, "audit")
			require.ErrorIs(t, s.Backup(ctx, tempPath(t), nil), onceward.ErrDamaged)

			_, err = s.Repair(ctx, nil)
			require.NoError(t, err)
			require.Equal(t, []string{"verdict:a", "verdict:c", "purge:", "repair:"}, story(t, s))
			require.Equal(t, "lost: "+found[0].What, trail(t, s)[3].Detail)
			require.NoError(t, s.Health(ctx), "a lost entry is no lost record")
		})
	}
}

func TestTheRepairOfAWreckHasOneEntryAfterThoseInItsJournal(t *testing.T) {
	needsReplace(t)
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		ctx, path := t.Context(), tempPath(t)
		s := openAt(t, path, onceward.Options{})
		stockData(t, s, 0, 40)
		time.Sleep(time.Minute)
		require.Empty(t, findDamage(t, s)) // moves the journal into the file
		require.NoError(t, judge(ctx, s, "logged"))
		wreck := imageOf(t, path).write(t, tempPath(t))
		spoilRoot("lanes")(t, wreck)

		salvaged := openHarmed(t, wreck, onceward.Options{Salvage: true})
		_, err := salvaged.Repair(ctx, nil)
		require.NoError(t, errors.Join(err, salvaged.Close()))
		repaired := openAt(t, wreck, onceward.Options{AuditTTL: 30 * time.Second})
		_, err = repaired.Sweep(ctx)
		require.NoError(t, err)
		require.Equal(t, []string{"verdict:logged", "repair:"}, story(t, repaired))
	})
}

func TestAFlippedBitNeverChangesOrHidesAnEntryInSilence(t *testing.T) {
	t.Parallel()
	ctx, path := t.Context(), tempPath(t)
	s := openAt(t, path, onceward.Options{})
	var operators sync.WaitGroup
	for n := range 60 { // for several pages
		operators.Go(func() { assert.NoError(t, judge(ctx, s, fmt.Sprint(n))) })
	}
	operators.Wait()
	want := trail(t, s)
	require.NoError(t, s.Backup(ctx, path+".small", nil))
	sound := imageOf(t, path+".small")[""]

	random, harmed := rand.New(rand.NewPCG(1, 2)), tempPath(t)
	for range 100 {
		// The ID is the key, and it is followed by the link and the checksum.
		id, err := hex.DecodeString(want[random.IntN(len(want))].ID)
		require.NoError(t, err)
		file, offset, bit := slices.Clone(sound), random.IntN(48)-1, byte(1)<<random.IntN(8)
		for at := range len(sound) - len(id) {
			if sound[at] == id[0] && bytes.HasPrefix(sound[at:], id) {
				file[at+offset] ^= bit
			}
		}
		require.NoError(t, os.WriteFile(harmed, file, 0o600))
		s, err := onceward.Open(harmed, quietly(onceward.Options{ReadOnly: true}))
		if errors.Is(err, onceward.ErrDamaged) {
			continue
		}
		require.NoError(t, err)
		for _, newestFirst := range []bool{false, true} {
			var read, damage int
			for e, err := range s.Audit(ctx, onceward.AuditFilter{NewestFirst: newestFirst}) {
				if err != nil {
					require.ErrorIs(t, err, onceward.ErrDamaged)
					damage++
				} else {
					require.Contains(t, want, e)
					read++
				}
				require.LessOrEqual(t, read+damage, 2*len(want), "it goes round in a circle")
			}
			require.True(t, damage > 0 || read == len(want), "%d entries are hidden", len(want)-read)
		}
		require.NoError(t, s.Close())
	}
}

func TestOutboxActionsHaveEntries(t *testing.T) {
	withAndWithoutJournal(t, func(t *testing.T, opts onceward.Options) {
		ctx, s := onceward.WithActor(t.Context(), onceward.Actor{Name: "dave"}), openStore(t, opts)
		var id string
		for range 2 {
			require.NoError(t, s.Update(ctx, func(_ context.Context, tx *onceward.Tx) (err error) {
				id, err = outbox.Send(tx, outbox.Message{Topic: "orders", Body: []byte("tea")})
				return err
			}))
		}
		_, err := outbox.Retry(ctx, s, outbox.Filter{Topic: "orders"})
		require.NoError(t, err)
		for range 2 { // the second finds nothing
			_, err = outbox.Drop(ctx, s, outbox.Filter{IDs: []string{id}})
			require.NoError(t, err)
		}
		var got []string
		for _, e := range trail(t, s) {
			got = append(got, fmt.Sprintln(e.By, e.Action, e.Count, e.Detail))
		}
		require.Equal(t, []string{"dave outbox_retry 2 topic \"orders\"\n", "dave outbox_drop 1 IDs " + id + "\n"}, got)
	})
}

func TestAStoreThatIsOpenedWithoutAuditTTLKeepsToTheLastOne(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		ctx, path := t.Context(), tempPath(t)
		s := openAt(t, path, onceward.Options{AuditTTL: time.Minute})
		require.NoError(t, judge(ctx, s, "k"))
		copied := openStore(t, onceward.Options{})
		_, err := onceward.Copy(ctx, s, copied, func(onceward.Copied) error { return nil })
		require.NoError(t, errors.Join(err, s.Close()))

		s = openAt(t, path, onceward.Options{})
		time.Sleep(50 * time.Second)
		require.Len(t, trail(t, s), 1)
		require.Len(t, trail(t, copied), 1)
		time.Sleep(20 * time.Second)
		require.Empty(t, trail(t, s))
		require.Empty(t, trail(t, copied))
	})
}

func TestAWallClockThatIsYearsAheadAtOpenSweepsNoEntry(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		path := tempPath(t)
		time.Sleep(30 * 365 * 24 * time.Hour) // to a date that the store believes
		s := openAt(t, path, onceward.Options{})
		require.NoError(t, errors.Join(judge(t.Context(), s, "k"), s.Close()))
		time.Sleep(3 * 365 * 24 * time.Hour)
		s = openAt(t, path, onceward.Options{})
		_, err := s.Sweep(t.Context())
		require.NoError(t, err)
		require.Len(t, trail(t, s), 1)
	})
}

func TestAPurgeHasItsEntryPastTheQuota(t *testing.T) {
	withAndWithoutJournal(t, func(t *testing.T, opts onceward.Options) {
		path := tempPath(t)
		s := openAt(t, path, opts)
		require.NoError(t, errors.Join(pair(s, "k"), s.Close()))
		opts.MaxBytes = 1
		s = openAt(t, path, opts)
		require.ErrorIs(t, s.Health(t.Context()), onceward.ErrQuota)
		purged, err := s.Purge(t.Context(), onceward.Filter{State: onceward.StateCompleted})
		require.NoError(t, err)
		require.Equal(t, 1, purged.Deleted)
		require.Equal(t, []string{"purge:"}, story(t, s))
	})
}

const auditChildVariable = "ONCEWARD_TEST_AUDIT_FILE"

// judgeUntilKilled gives verdicts from several goroutines, and purges every other record. It
// prints a line for each.
func judgeUntilKilled(t *testing.T, path string, opts onceward.Options) {
	ctx, s := t.Context(), openAt(t, path, opts)
	var operators sync.WaitGroup
	for operator := range 4 {
		operators.Go(func() {
			for n := range 10_000 {
				key := fmt.Sprint(os.Getpid(), "-", operator, "-", n)
				err := judge(ctx, s, key)
				if err == nil && n%2 == 1 {
					_, err = s.Purge(ctx, onceward.Filter{Scope: benchRequest(key).Scope, Key: key})
				}
				if err != nil {
					return
				}
				fmt.Println("judged")
			}
		})
	}
	operators.Wait()
}

func TestAKillLeavesNoEffectWithoutItsEntryAndNoEntryWithoutItsEffect(t *testing.T) {
	withAndWithoutJournal(t, func(t *testing.T, opts onceward.Options) {
		if path := os.Getenv(auditChildVariable); path != "" {
			judgeUntilKilled(t, path, opts)
			return
		}
		path := tempPath(t)
		for _, lines := range []int{1, 6, 13} {
			child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
			child.Env = append(os.Environ(), auditChildVariable+"="+path)
			out, err := child.StdoutPipe()
			require.NoError(t, errors.Join(err, child.Start()))
			scanner := bufio.NewScanner(out)
			for range lines {
				require.True(t, scanner.Scan())
				require.Equal(t, "judged", scanner.Text())
			}
			require.NoError(t, child.Process.Kill())
			require.Error(t, child.Wait())
		}

		s := openAt(t, path, opts)
		byTrail, byRecords := map[string]bool{}, map[string]bool{}
		for _, e := range trail(t, s) {
			require.Equal(t, e.Action == onceward.AuditPurge, byTrail[e.Key], "%s of %s", e.Action, e.Key)
			byTrail[e.Key] = true
			if e.Action == onceward.AuditPurge {
				delete(byTrail, e.Key)
			}
		}
		for rec, err := range s.List(t.Context(), onceward.Filter{State: onceward.StateCompleted}) {
			require.NoError(t, err)
			byRecords[rec.Key] = true
		}
		require.NotEmpty(t, byRecords)
		require.Equal(t, byRecords, byTrail)
	})
}
