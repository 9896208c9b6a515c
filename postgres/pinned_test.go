package postgres

// testdata/version2.sql stands for the databases that users have. It has the same contents twice: under the
// name "plain" from before the store had a key, and under "secret" from afterwards. If the test fails, mend
// the code: never the file.

import (
	"bytes"
	"fmt"
	"testing"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncekey"
	"github.com/onceward/onceward/outbox"
)

func (d *database) pinnedKeys() oncekey.Source {
	key, err := oncekey.New(bytes.Repeat([]byte{1}, oncekey.SecretSize))
	d.NoError(err)
	return oncekey.Static(key)
}

func TestADatabaseOfVersion2OpensWhole(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	d.loadPinned("testdata/version2.sql")
	opts := withKeys(d.pinnedKeys())
	opts.Lease = 5 * time.Second // after a restore, a replica waits for a fifth of this
	a := d.replica(opts)

	var audit, messages []string
	for entry, err := range a.Audit(d.ctx, onceward.AuditFilter{Scope: scope}) {
		d.NoError(err)
		audit = append(audit, fmt.Sprint(entry.Key, ": ", entry.State, ", ", entry.Reason))
	}
	d.ElementsMatch([]string{"plain resolved: completed, asked the bank", "secret resolved: completed, asked the bank"}, audit)
	for m, err := range outbox.List(d.ctx, a.Store, outbox.Filter{}) {
		d.NoError(err)
		messages = append(messages, fmt.Sprintf("%s: %d %q, parked %t", m.Body, m.Attempts, m.Error, m.Parked))
	}
	d.Equal([]string{
		`plain first: 1 "no route", parked true`, `plain second: 0 "", parked false`,
		`secret first: 1 "no route", parked true`, `secret second: 0 "", parked false`,
	}, messages)

	for _, name := range []string{"plain", "secret"} {
		claim, rec, err := a.Reserve(d.ctx, request(name+" completed"))
		d.NoError(err)
		d.Nil(claim)
		d.Equal(response, rec.Response)
		d.Equal("asked the bank", d.is(a, name+" resolved", onceward.StateCompleted).Reason)

		d.refused(a, request(name+" steps"), onceward.ErrOutcomeUnknown)
		rec = d.is(a, name+" steps", onceward.StateUnknown)
		d.Equal(bytes.Repeat([]byte("input "), 1500), rec.Input, "it is large enough to be archived")
		d.Len(rec.Steps, 2)
		d.Equal(`charge completed "ch_1"`, fmt.Sprintf("%s %s %s", rec.Steps[0].Name, rec.Steps[0].State, rec.Steps[0].Value))
		d.Equal("ship unknown timed out", fmt.Sprint(rec.Steps[1].Name, " ", rec.Steps[1].State, " ", rec.Steps[1].Error))

		keying, err := a.DeclaredKeying(d.ctx, name)
		d.NoError(err)
		d.Equal("by account", keying)
	}
	for damage, err := range a.Check(d.ctx, nil) {
		d.NoError(err)
		d.Fail("the check found damage", "%v", damage)
	}
	_, err := Open(d.ctx, d.admin, withKeys(nil))
	d.ErrorContains(err, "key")

	fresh := newDatabase(t)
	fresh.exec(Schema())
	d.Equal(fresh.layout(), d.layout(), "a change to the schema needs a new version, and an upgrade")
}
