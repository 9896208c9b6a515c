package onceward_test

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/pages"
)

const pageSize = 4096

// harm changes b, which was older a few commits before, at or near a place that is not blank.
type harm struct {
	name string
	// misleads means that it leaves pages that are sound in themselves, which a read may believe.
	misleads bool
	// erases means that it can leave no trace of what it hits.
	erases bool
	apply  func(r *rand.Rand, b, older []byte, at int) []byte
}

func flipBit(r *rand.Rand, b []byte, at int) []byte {
	b[min(at, len(b)-1)] ^= 1 << r.IntN(8)
	return b
}

func pageAt(b []byte, at int) []byte {
	return b[min(at&^(pageSize-1), len(b)):min(at|(pageSize-1)+1, len(b))]
}

var harms = []harm{
	{name: "a flipped bit", apply: func(r *rand.Rand, b, _ []byte, at int) []byte { return flipBit(r, b, at) }},
	{name: "a flipped bit near a page's start", apply: func(r *rand.Rand, b, _ []byte, at int) []byte {
		return flipBit(r, b, at&^(pageSize-1)+r.IntN(16<<r.IntN(5)))
	}},
	{name: "a flipped bit in a header", apply: func(r *rand.Rand, b, _ []byte, _ int) []byte {
		return flipBit(r, b, r.IntN(2)*pageSize+r.IntN(80))
	}},
	{name: "many flipped bits", apply: func(r *rand.Rand, b, _ []byte, _ int) []byte {
		for range 2 + r.IntN(30) {
			flipBit(r, b, written(r, b))
		}
		return b
	}},
	{name: "truncation", apply: func(r *rand.Rand, b, _ []byte, at int) []byte { return b[:at&^(r.IntN(2)*(pageSize-1))] }},
	{name: "a blank sector", erases: true, apply: func(_ *rand.Rand, b, _ []byte, at int) []byte {
		clear(b[at&^511:][:512])
		return b
	}},
	{name: "a run of noise", erases: true, apply: func(r *rand.Rand, b, _ []byte, at int) []byte {
		for i := range min(1<<r.IntN(13), len(b)-at) {
			b[at+i] = byte(r.Uint32())
		}
		return b
	}},
	{name: "a page in the wrong place", erases: true, apply: func(r *rand.Rand, b, _ []byte, at int) []byte {
		copy(pageAt(b, max(at, 2*pageSize)), pageAt(b, written(r, b)))
		return b
	}},
	{name: "a dropped write", misleads: true, apply: func(_ *rand.Rand, b, older []byte, at int) []byte {
		// A header that was never written is a commit that never happened.
		at = max(at, 2*pageSize)
		copy(pageAt(b, at), pageAt(older, at))
		return b
	}},
}

// written picks a place in a sector that is not blank.
func written(r *rand.Rand, b []byte) int {
	for {
		if at := r.IntN(len(b)); bytes.Count(b[at&^511:][:512], []byte{0}) < 512 {
			return at
		}
	}
}

// specimen is a store as a crash left it.
type specimen struct {
	opts         onceward.Options
	image, older diskImage
	truth        inventory
	// last names what the last write of the file, and of its journal, made.
	last []string
}

const specimenSize = 300

// fromEnd names the record that a specimen's last write made, or with 2 the write before.
func fromEnd(n int) string {
	req := stockRequest(specimenSize - n)
	return recordName(req.Scope, req.Key)
}

// A specimen's index is packed, and may be one of these too.
const (
	partlyPending = "pending"
	// partlyFormat1 has single entries, some of which later writes absorb.
	partlyFormat1 = "format 1"
	// partlyExpired has stale pointers, some for keys that are used again, and rows that are due.
	partlyExpired = "expired"
)

// stockBriefly completes keys of the stock that are due at once, and moves them into the file.
func stockBriefly(t *testing.T, s *onceward.Store, from, to int) {
	spread(t, 32, to-from, func(i int) error {
		req := stockRequest(from + i)
		req.TTL = time.Millisecond
		claim, _, err := s.Reserve(t.Context(), req)
		if err != nil {
			return err
		}
		return claim.Complete(t.Context(), onceward.Response{})
	})
	require.Empty(t, findDamage(t, s))
	time.Sleep(time.Millisecond)
}

func newSpecimen(t *testing.T, opts onceward.Options, index string) *specimen {
	path := tempPath(t)
	s, sp := stocked(t, path, opts), &specimen{opts: opts}
	require.Empty(t, findDamage(t, s)) // moves the journal into the file
	pending := index == partlyPending || index == partlyExpired
	switch index {
	case partlyFormat1:
		require.NoError(t, s.FileDriver().EditFile(t.Context(), func(table *layout.Table) error { return unpackIndex(t, table.Tx) }))
	case partlyExpired:
		stockBriefly(t, s, specimenSize-40, specimenSize+40) // enough to go by range
		_, err := s.Sweep(t.Context())
		require.NoError(t, err)
	}
	if pending {
		makePending(t, s, 2)
	}
	sp.older = imageOf(t, path)
	if pending {
		makePending(t, s, 3)
	}
	if index == partlyExpired {
		stockBriefly(t, s, specimenSize+40, specimenSize+120)
	}
	stockData(t, s, stockSize/2, stockSize)
	before := takeInventory(t, s, specimenSize)
	stockData(t, s, stockSize, stockSize+1)
	journaled := imageOf(t, path)["-journal"] != nil
	for name := range takeInventory(t, s, specimenSize) {
		if before[name] == "" && journaled {
			sp.last = append(sp.last, name)
		}
	}
	stockRecords(t, s, stockSize, specimenSize-2)
	stockRecords(t, s, specimenSize-2, specimenSize-1)
	stockRecords(t, s, specimenSize-1, specimenSize)
	sp.last = append(sp.last, fromEnd(1))
	sp.image, sp.truth = imageOf(t, path), takeInventory(t, s, specimenSize)
	return sp
}

// damageRun says how many files to damage. The seed picks the damage, and not the layout
// of the file, which differs from run to run. So go test -artifacts keeps a file that fails.
func damageRun(t *testing.T, quick, long int) (files int, seed uint64) {
	seed, err := strconv.ParseUint(cmp.Or(os.Getenv("ONCEWARD_SEED"), "1"), 10, 64)
	require.NoError(t, err)
	if os.Getenv("ONCEWARD_LONG") == "1" {
		return long, seed
	} else if testing.Short() {
		return quick / 4, seed
	}
	return quick, seed
}

func TestDamagedFilesGiveErrorsAndNeverWrongAnswers(t *testing.T) {
	files, seed := damageRun(t, 8*len(harms), 10_000)
	for _, name := range []string{"file", "journal", partlyPending, partlyFormat1, partlyExpired} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var sp *specimen
			outcomes := map[string]int{}
			for i := range files / 2 {
				if i%500 == 0 {
					sp = newSpecimen(t, onceward.Options{SingleFile: name == "file" || name == partlyFormat1}, name)
				}
				r, h := rand.New(rand.NewPCG(seed, uint64(i))), harms[i%len(harms)]
				image, suffix := maps.Clone(sp.image), ""
				if image["-journal"] != nil && r.IntN(3) == 0 && !h.misleads {
					suffix = "-journal"
				}
				at := written(r, image[suffix])
				image[suffix] = h.apply(r, bytes.Clone(image[suffix]), sp.older[suffix], at)
				t.Run(fmt.Sprintf("%d %s at %d%s", i, h.name, at, suffix), func(t *testing.T) {
					t.Cleanup(func() {
						if t.Failed() {
							image.write(t, filepath.Join(t.ArtifactDir(), "damaged.db"))
						}
					})
					outcomes[sp.examine(t, image, h.misleads, h.erases && suffix != "")]++
				})
			}
			t.Logf("seed %d, %d files: %v", seed, files/2, outcomes)
		})
	}
}

// examine puts a damaged image through all that a user might do, and says what noticed the damage.
func (sp *specimen) examine(t *testing.T, image diskImage, misleads, erasesFrames bool) (outcome string) {
	var log bytes.Buffer
	path := image.write(t, tempPath(t))
	s, err := onceward.Open(path, onceward.Options{ReadOnly: true, Logger: slog.New(slog.NewTextHandler(&log, nil))})
	truth := sp.truth
	if strings.Contains(log.String(), "last write is not whole") || strings.Contains(log.String(), "headers is unreadable") {
		// This alone cannot be told from a write that a power cut tore.
		truth, outcome = maps.Clone(truth), "taken for a torn write"
		maps.DeleteFunc(truth, func(name, _ string) bool { return slices.Contains(sp.last, name) })
	}
	if err != nil {
		require.True(t, errors.Is(err, onceward.ErrDamaged) || errors.Is(err, onceward.ErrForeignFile), "%v", err)
		_, err = onceward.Open(path, quietly(sp.opts))
		require.Error(t, err, "a writer took what a reader refused")
		left := imageOf(t, path)
		if size := len(image[""]); runtime.GOOS == "windows" && len(bytes.TrimRight(left[""], "\x00")) <= size {
			left[""] = left[""][:size] // bbolt pads a file with zeros there, to map it
		}
		require.True(t, image.equal(left), "a refused file was changed")
		if sp.repairs(t, path, truth, misleads) {
			return "refused by Open, then repaired"
		}
		return "refused by Open"
	}

	defer s.Close()
	got, found := takeInventory(t, s, specimenSize), findDamage(t, s)
	require.NoError(t, s.Close())
	if erasesFrames && got[fromEnd(1)] == "" {
		// A last frame with no header is what a disk that never got the write would hold.
		// The frame before then passes for the last, and the same noise may have reached it.
		truth, outcome = maps.Clone(truth), cmp.Or(outcome, "taken for a write that never began")
		delete(truth, fromEnd(1))
		if name := fromEnd(2); got[name] != "" && earlier(got[name], truth[name]) {
			truth[name] = got[name]
		}
	}
	refused, misled := compare(t, truth, got, misleads)
	switch {
	case misled:
		outcome = "misled a read, found by Check"
	case refused:
		outcome = "found by a read"
	case len(found) > 0:
		outcome = cmp.Or(outcome, "found by Check")
	}
	if refused || misled {
		require.NotEmpty(t, found, "Check missed what a read met")
	}
	if !misled {
		sp.serves(t, image.write(t, tempPath(t)), truth)
	}
	if len(found) > 0 {
		sp.repairs(t, path, truth, misleads)
	}
	return cmp.Or(outcome, "no effect")
}

// earlier reports whether got was true before want: nothing yet, or the same operation with no outcome.
func earlier(got, want string) bool {
	operation, open := strings.CutPrefix(got, "open ")
	return got == "" || open && strings.Contains(want, operation)
}

// compare fails on an answer that is neither true nor an error. Damage that misleads may also give an earlier one.
func compare(t *testing.T, truth, got inventory, misleads bool) (refused, misled bool) {
	refused = slices.Contains(slices.Collect(maps.Values(got)), unreadable)
	for name, want := range truth {
		// A message that cannot be read has no ID to be listed by.
		if got[name] == want || got[name] == unreadable || got[name] == "" && strings.HasPrefix(name, "message") && got["message "] == unreadable {
			continue
		}
		require.True(t, misleads && earlier(got[name], want), "%s is %.80q, and should be %.80q", name, got[name], want)
		misled = true
	}
	return refused, misled
}

// Open reads all of a small file, but not the leaves of a large one. Damage to the leaves
// of a file that is open stands for that.
func TestDamageThatOpenDidNotSeeGivesErrorsAndNeverWrongAnswers(t *testing.T) {
	files, seed := damageRun(t, 16, 300)
	sp := newSpecimen(t, onceward.Options{}, partlyPending)
	for i := range files {
		r, h := rand.New(rand.NewPCG(seed, uint64(i))), harms[[]int{0, 1, 1, 1, 5, 6}[i%6]]
		t.Run(fmt.Sprint(i, " ", h.name), func(t *testing.T) {
			path := sp.image.write(t, tempPath(t))
			s := openHarmed(t, path, sp.opts)
			require.Empty(t, findDamage(t, s))
			b := imageOf(t, path)[""]
			at := written(r, b)
			for binary.NativeEndian.Uint16(pageAt(b, at)[8:]) != 2 { // a leaf
				at = written(r, b)
			}
			file, err := os.OpenFile(path, os.O_WRONLY, 0)
			require.NoError(t, err)
			_, err = file.WriteAt(pageAt(h.apply(r, b, nil, at), at), int64(at&^(pageSize-1)))
			require.NoError(t, errors.Join(err, file.Close()))

			serve(t, s, sp.truth)
			// Deleting one scope rewrites pages all over the file.
			if _, err := s.Purge(t.Context(), onceward.Filter{Scope: "globex"}); err != nil {
				require.ErrorIs(t, err, onceward.ErrDamaged)
			}
			rest := maps.Clone(sp.truth)
			maps.DeleteFunc(rest, func(name, _ string) bool { return strings.Contains(name, "globex") })
			compare(t, rest, takeInventory(t, s, specimenSize), false)
		})
	}
}

func TestAWrongLengthInTheListOfScopesCostsNoMemory(t *testing.T) {
	sp := newSpecimen(t, onceward.Options{SingleFile: true}, "")
	path := sp.image.write(t, tempPath(t))
	db, err := bbolt.Open(path, 0o600, &bbolt.Options{ReadOnly: true})
	require.NoError(t, err)
	var leafAt int
	require.NoError(t, errors.Join(db.View(func(tx *bbolt.Tx) error {
		leafAt = int(tx.Bucket(layout.ScopesBucket).Root()) * pageSize
		return nil
	}), db.Close()))
	s := openHarmed(t, path, onceward.Options{ReadOnly: true})

	const claimed = 64 << 20
	leaf := bytes.Clone(pageAt(sp.image[""], leafAt))
	for i := range int(binary.NativeEndian.Uint16(leaf[10:])) {
		binary.NativeEndian.PutUint32(leaf[16+16*i+12:], claimed) // the length of the value
	}
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	require.NoError(t, err)
	_, err = file.WriteAt(leaf, int64(leafAt))
	require.NoError(t, errors.Join(err, file.Close()))

	var before, after runtime.MemStats
	var damage error
	runtime.ReadMemStats(&before)
	for i := range 4 {
		req := stockRequest(i)
		_, err := s.Get(t.Context(), req.Scope, req.Key)
		damage = cmp.Or(damage, err)
	}
	runtime.ReadMemStats(&after)
	require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(claimed), "the length was believed")
	require.ErrorIs(t, damage, onceward.ErrDamaged)
}

// Open has seen every bucket, and damage can hide one later.
func TestABucketThatIsHiddenWhileTheFileIsOpenIsNotTakenForEmpty(t *testing.T) {
	t.Parallel()
	sp := newSpecimen(t, onceward.Options{}, partlyPending)
	for _, name := range []string{"unique", "values", "audit", "messages", "lanes", "ready", "running", "settled", "unknown", "scopes", "names"} {
		t.Run(name, func(t *testing.T) {
			path := sp.image.write(t, tempPath(t))
			s := openHarmed(t, path, sp.opts)
			require.Empty(t, findDamage(t, s)) // moves the journal into the file
			misspell(t, path, name)

			err := s.View(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
				if tx.Data().Bucket([]byte("invoices")) == nil {
					return errors.New("the application's data seems to be gone")
				}
				return nil
			})
			if err != nil {
				require.ErrorIs(t, err, onceward.ErrDamaged)
			}
			var auditErr error
			for _, err := range s.Audit(t.Context(), onceward.AuditFilter{}) {
				auditErr = cmp.Or(auditErr, err)
			}
			require.Equal(t, name == "audit", errors.Is(auditErr, onceward.ErrDamaged), "%v", auditErr)
			require.NotEmpty(t, findDamage(t, s))
			require.ErrorIs(t, s.Backup(t.Context(), tempPath(t), nil), onceward.ErrDamaged)
			serve(t, s, sp.truth)
		})
	}
}

// misspell flips a bit of a name in the top page of a file's newest commit.
func misspell(t *testing.T, path, name string) {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	require.NoError(t, err)
	newest := pages.ReadHeader(file, pageSize, 0)
	if other := pages.ReadHeader(file, pageSize, 1); other.Commit > newest.Commit {
		newest = other
	}
	root := int(newest.Root) * pageSize
	page := make([]byte, pageSize)
	_, err = file.ReadAt(page, int64(root))
	require.NoError(t, err)
	at := bytes.LastIndex(page, []byte(name))
	require.Positive(t, at)
	_, err = file.WriteAt([]byte{name[len(name)-1] ^ 1}, int64(root+at+len(name)-1))
	require.NoError(t, errors.Join(err, file.Close()))
}

func TestHiddenDataOfFormat1IsNotTakenForAbsent(t *testing.T) {
	t.Parallel()
	path := unpackPinned(t, "closed")
	s := openHarmed(t, path, onceward.Options{ReadOnly: true})
	misspell(t, path, "data")
	require.ErrorIs(t, s.View(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		tx.Data().Bucket([]byte("invoices"))
		return nil
	}), onceward.ErrDamaged)
}

func TestASettingWithADamagedKeyIsNotTakenForUnset(t *testing.T) {
	t.Parallel()
	path := tempPath(t)
	s := openHarmed(t, path, onceward.Options{})
	require.NoError(t, s.FileDriver().EditFile(t.Context(), func(table *layout.Table) error {
		return layout.WriteSetting(table.Tx, "colour", "red")
	}))
	require.NoError(t, s.Close())
	image := imageOf(t, path)
	image[""] = bytes.ReplaceAll(image[""], []byte("setting:colour"), []byte("setting:colous"))

	file := openHarmed(t, image.write(t, tempPath(t)), onceward.Options{}).FileDriver()
	_, err := file.Setting(t.Context(), "colour")
	require.ErrorIs(t, err, onceward.ErrDamaged)
	value, err := file.Setting(t.Context(), "size")
	require.NoError(t, err)
	require.Empty(t, value)
}

// A dropped write leaves an old page, or pointers to pages that others have taken since. One
// scope then seems to have another's keys, and those must not pass for the records that are lost.
func TestARepairDoesNotTakeAnotherScopesKeysForLostRecords(t *testing.T) {
	needsReplace(t)
	t.Parallel()
	sp := newSpecimen(t, onceward.Options{SingleFile: true}, partlyFormat1)
	db, err := bbolt.Open(sp.image.write(t, tempPath(t)), 0o600, &bbolt.Options{ReadOnly: true})
	require.NoError(t, err)
	var acme, globex, rows uint64
	require.NoError(t, errors.Join(db.View(func(tx *bbolt.Tx) error {
		scopes := tx.Bucket(layout.ScopesBucket)
		acme, globex = uint64(scopes.Bucket([]byte("acme")).Root()), uint64(scopes.Bucket([]byte("globex")).Root())
		for child := range (pages.Mapped{Bytes: sp.image[""], PageSize: pageSize}).Children(uint64(tx.Bucket(layout.SettledBucket).Root())) {
			if bytes.Contains(pageAt(sp.image[""], int(child)*pageSize), []byte("acme")) {
				rows = child
			}
		}
		return nil
	}), db.Close()))
	entry := func(scope string, root uint64) []byte { return binary.NativeEndian.AppendUint64([]byte(scope), root) }
	t.Run("an old list of scopes", func(t *testing.T) {
		file := bytes.ReplaceAll(sp.image[""], entry("acme", acme), entry("acme", globex))
		file = bytes.ReplaceAll(file, entry("globex", globex), entry("globex", rows))
		require.True(t, sp.repairs(t, diskImage{"": file}.write(t, tempPath(t)), sp.truth, false))
	})
	t.Run("an old page in an index, and lost rows", func(t *testing.T) {
		file := bytes.Clone(sp.image[""])
		leaf := globex
		for child := range (pages.Mapped{Bytes: file, PageSize: pageSize}).Children(globex) {
			leaf = child
		}
		copy(pageAt(file, int(acme)*pageSize)[8:], pageAt(file, int(leaf)*pageSize)[8:]) // all but its number
		clear(pageAt(file, int(rows)*pageSize))
		require.True(t, sp.repairs(t, diskImage{"": file}.write(t, tempPath(t)), sp.truth, false))
	})
}

func (sp *specimen) serves(t *testing.T, path string, truth inventory) {
	s, err := onceward.Open(path, quietly(sp.opts))
	if err != nil {
		require.ErrorIs(t, err, onceward.ErrDamaged)
		return
	}
	defer s.Close()
	serve(t, s, truth)
}

// serve runs a service, whose writes must not turn damage into a wrong answer.
func serve(t *testing.T, s *onceward.Store, truth inventory) {
	spread(t, 32, specimenSize, func(i int) error {
		req := stockRequest(i)
		if want := truth[recordName(req.Scope, req.Key)]; want != "" && !strings.HasPrefix(want, "retryable") {
			if claim, _, _ := s.Reserve(t.Context(), req); claim != nil {
				return fmt.Errorf("the work for %s would run again", req.Key)
			}
		}
		if req.Key += "-next"; i%10 != 0 {
			return nil
		}
		claim, _, err := s.Reserve(t.Context(), req)
		if err == nil {
			err = claim.Complete(t.Context(), onceward.Response{})
		}
		if errors.Is(err, onceward.ErrDamaged) {
			return nil
		}
		return err
	})
	findDamage(t, s) // moves the journal into the file
	if _, err := s.Sweep(t.Context()); err != nil {
		require.ErrorIs(t, err, onceward.ErrDamaged)
	}
	compare(t, truth, takeInventory(t, s, specimenSize), false)
}

// repairs wants Repair to refuse, or to leave a sound file that lacks only what it said.
func (sp *specimen) repairs(t *testing.T, path string, truth inventory, misleads bool) bool {
	s, err := onceward.Open(path, quietly(onceward.Options{Salvage: true}))
	if err != nil {
		return false
	}
	removed, err := s.Repair(t.Context(), nil)
	_ = s.Close()
	if errors.Is(err, onceward.ErrDamaged) || runtime.GOOS == "windows" && errors.Is(err, errors.ErrUnsupported) {
		return false
	}
	require.NoError(t, err)

	s = openHarmed(t, path, onceward.Options{})
	require.Empty(t, findDamage(t, s))
	got := takeInventory(t, s, specimenSize)
	requireHeld(t, s, truth, got)
	got.dropStandIns()
	for name, want := range truth {
		require.True(t, got[name] == want || got[name] == "" || misleads && earlier(got[name], want),
			"%s is %.80q after a repair, and should be %.80q", name, got[name], want)
	}
	requireOwnedUp(t, truth, got, removed)
	return true
}

// survivors is takeInventory without the unknown records that stand in for lost ones, which have no operation ID.
func survivors(t *testing.T, s *onceward.Store, size int) inventory {
	inv := takeInventory(t, s, size)
	inv.dropStandIns()
	return inv
}

func (inv inventory) dropStandIns() {
	maps.DeleteFunc(inv, func(_, value string) bool { return value == "open " })
}

// requireNothingRunsAgain wants a repaired store to hold every key that it had, or else to have a gap.
func requireNothingRunsAgain(t *testing.T, s *onceward.Store, truth inventory) {
	t.Helper()
	requireHeld(t, s, truth, takeInventory(t, s, specimenSize))
}

// requireHeld is requireNothingRunsAgain for a store whose inventory is got.
func requireHeld(t *testing.T, s *onceward.Store, truth, got inventory) {
	t.Helper()
	if _, held := s.Gap(); held {
		return
	}
	for name := range truth {
		require.False(t, strings.HasPrefix(name, "record") && got[name] == "", "%s would run again", name)
	}
}

// requireOwnedUp wants each thing that a repair lost to be named for sure, or else counted.
func requireOwnedUp(t *testing.T, truth, got inventory, removed []onceward.Damage) {
	t.Helper()
	named, counted := map[string]bool{}, map[string]int{}
	for _, d := range removed {
		if strings.HasPrefix(d.What, "the record is missing") {
			named[recordName(d.Scope, d.Key)] = true
			continue
		}
		n := 1
		if _, err := fmt.Sscan(d.What, &n); err != nil && strings.Contains(d.What, "may be missing") {
			n = len(truth)
		}
		for _, kind := range []string{"record", "constraint", "message"} {
			if strings.Contains(d.What, kind) {
				counted[kind] += n
			}
		}
	}
	for name, want := range truth {
		if kind, _, _ := strings.Cut(name, " "); got[name] != want && !named[name] {
			counted[kind]--
			require.GreaterOrEqual(t, counted[kind], 0, "%s is gone, and Repair said only %v", name, removed)
		}
	}
}
