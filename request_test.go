package onceward_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func TestJoinScopeIsPrintableAndHasNoCollisions(t *testing.T) {
	seen := map[string][]string{}
	for _, parts := range [][]string{
		{"a", "b"}, {"a/b"}, {"a%2Fb"}, {"a", "", "b"}, {"a/", "b"}, {"a", "/b"}, {"ab"}, {"ab", ""}, {"a\x00", "\xff\n"},
	} {
		scope := onceward.JoinScope(parts...)
		require.Regexp(t, `^[!-~]+$`, scope)
		require.NotContains(t, seen, scope)
		seen[scope] = parts
	}
}

// Providers hold these IDs across our upgrades.
func TestChildIDsArePinned(t *testing.T) {
	rec := onceward.Record{OperationID: "order-7"}
	require.Equal(t, "2312d755-89d6-8b37-87a0-c5380839f6ec", rec.ChildID("charge"))
}

func TestTriageSortsEveryAnswer(t *testing.T) {
	for want, errs := range map[onceward.Action][]error{
		onceward.Acknowledge: {onceward.ErrResponseGone},
		onceward.Redeliver:   {onceward.ErrInProgress, onceward.ErrUnavailable},
		onceward.DeadLetter:  {&onceward.MismatchError{}, &onceward.FailedError{}, onceward.ErrInvalid},
		onceward.Hold: {
			onceward.ErrOutcomeUnknown, onceward.ErrClaimLost, onceward.ErrNotRecorded, errors.New("unheard of"),
			errors.Join(onceward.ErrUnavailable, onceward.ErrDamaged),
		},
	} {
		for _, err := range errs {
			require.Equal(t, want, onceward.Triage(fmt.Errorf("consuming: %w", err)), "%v", err)
		}
	}
	require.Equal(t, onceward.Acknowledge, onceward.Triage(nil))
}

// folderBytes returns all that a store has on disk.
func folderBytes(t *testing.T, path string) (all []byte) {
	names, err := filepath.Glob(path + "*")
	require.NoError(t, err)
	for _, name := range names {
		b, err := os.ReadFile(name)
		require.NoError(t, err)
		all = append(all, b...)
	}
	return all
}

func TestReplaysAndRefusalsWriteNothing(t *testing.T) {
	d := newDevice(t, today, nil)
	require.NoError(t, pair(d.store, "done"))
	_, _, err := d.store.Reserve(t.Context(), benchRequest("unknown"))
	require.NoError(t, err)
	d.boot(today)
	before := folderBytes(t, d.path)

	other := benchRequest("done")
	other.Kind = "other"
	for _, req := range []onceward.Request{benchRequest("done"), benchRequest("unknown"), other, {}} {
		claim, _, _ := d.store.Reserve(t.Context(), req)
		require.Nil(t, claim)
	}
	d.file.Tick()
	require.True(t, bytes.Equal(before, folderBytes(t, d.path)), "the file changed")
}

func TestSecretsReachNeitherTheDiskNorTheLog(t *testing.T) {
	const card = "4242424242424242"
	var log bytes.Buffer
	path := tempPath(t)
	s := openAt(t, path, onceward.Options{Logger: slog.New(slog.NewTextHandler(&log, nil))})
	req := onceward.Request{Scope: "acme", Key: "k\nlevel=ERROR \x1b[2J", Fingerprint: onceward.FingerprintBytes([]byte(card))}
	_, err := s.Run(t.Context(), req, func(ctx context.Context, c *onceward.Claim) error {
		c.OmitResponse()
		return c.Abandon(ctx, onceward.Response{Status: 500, Body: []byte(card)}, nil)
	})
	require.NoError(t, err)
	require.NoError(t, s.Close())

	require.False(t, bytes.Contains(folderBytes(t, path), []byte(card)))
	require.NotContains(t, log.String(), card)
	require.Regexp(t, `^[ -~]+created a new file[ -~]+\n[ -~]+outcome unknown[ -~]+\n$`, log.String(), "a key stays text, on one line")
}

func TestTheRootPackageLinksOnlyItsFiveLibraries(t *testing.T) {
	out, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f", "{{with .Module}}{{.Path}}{{else}}std/{{.ImportPath}}{{end}}", ".").Output()
	require.NoError(t, err)
	for dep := range strings.FieldsSeq(string(out)) {
		require.NotEqual(t, "std/net/http", dep)
		require.Regexp(t, `^(std/|github.com/(onceward|vmihailenco|go-json-experiment)/|github.com/google/btree$|go.etcd.io/bbolt$|golang.org/x/sys$)`, dep)
	}
}
