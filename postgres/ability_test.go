package postgres

import (
	"context"
	"crypto/rand"
	"errors"
	"iter"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
	"github.com/onceward/onceward/oncehttp"
	"github.com/onceward/onceward/outbox"
)

// anyStore stands for the calls that need no ability.
const anyStore onceward.Ability = 0

// callsByAbility returns a call of each part of the API that depends on the store's driver.
func (d *database) callsByAbility(s *onceward.Store) map[onceward.Ability]map[string]func() error {
	ctx := d.ctx
	fresh := func() onceward.Request { return request(rand.Text()) }
	claim := func() *onceward.Claim {
		req := fresh()
		req.InSteps = true
		return d.reserve(replica{Store: s}, req)
	}
	inFile := func(_ context.Context, tx *onceward.Tx) (string, error) { return outbox.Send(tx, note("a")) }
	nothing := func(context.Context, *onceward.Tx) error { return nil }
	return map[onceward.Ability]map[string]func() error{
		onceward.FileTransactions: {
			"Update":     func() error { return s.Update(ctx, nothing) },
			"View":       func() error { return s.View(ctx, nothing) },
			"DoTx":       func() error { _, _, err := onceward.DoTx(ctx, s, fresh(), inFile); return err },
			"StepTx":     func() error { return errorOf(onceward.StepTx(ctx, claim(), "step", inFile)) },
			"CompleteTx": func() error { return errorOf(onceward.CompleteTx(ctx, claim(), inFile)) },
			"oncehttp.Middleware": func() error {
				return errorOf(oncehttp.Middleware(s, oncehttp.Options{Scope: oncehttp.SharedScope, Transactional: true}))
			},
			"oncehttp.Commit": func() error {
				return oncehttp.Commit(s, httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/", nil),
					func(http.ResponseWriter, *http.Request, *onceward.Tx) error { return nil })
			},
		},
		onceward.PostgresTransactions: {
			"postgres.DoTx": func() error { _, _, err := d.order(replica{Store: s}, rand.Text(), nil); return err },
			"postgres.StepTx": func() error {
				return errorOf(StepTx(ctx, claim(), "step", func(context.Context, pgx.Tx, string) (int, error) { return 0, nil }))
			},
			"postgres.Commit": func() error { c := claim(); return Commit(ctx, d.sending(replica{}, pgx.ReadCommitted), c, response) },
			"postgres.Send": func() error {
				return pgx.BeginFunc(ctx, d.admin, func(tx pgx.Tx) error { return errorOf(Send(ctx, s, tx, note("a"))) })
			},
		},
		onceward.FileMaintenance: {
			"Backup":  func() error { return s.Backup(ctx, filepath.Join(d.t.TempDir(), "backup.db"), nil) },
			"Compact": func() error { return s.Compact(ctx, nil) },
		},
		onceward.OwnerLocks: {
			"OwnerLock": func() error {
				req := fresh()
				req.OwnerLock = rand.Text()
				_, _, err := s.Reserve(ctx, req)
				return err
			},
		},
		anyStore: {
			"Check":          func() error { return firstError(s.Check(ctx, nil)) },
			"List":           func() error { return firstError(s.List(ctx, onceward.Filter{})) },
			"Audit":          func() error { return firstError(s.Audit(ctx, onceward.AuditFilter{})) },
			"Repair":         func() error { return errorOf(s.Repair(ctx, nil)) },
			"Encrypt":        func() error { return errorOf(s.Encrypt(ctx, []byte("value"), "place")) },
			"AcceptGap":      func() error { return errorOf(s.AcceptGap(ctx)) },
			"Reconcile":      func() error { return errorOf(s.Reconcile(ctx)) },
			"Sweep":          func() error { return errorOf(s.Sweep(ctx)) },
			"Purge":          func() error { return errorOf(s.Purge(ctx, onceward.Filter{Scope: "other"})) },
			"Stats":          func() error { return errorOf(s.Stats(ctx)) },
			"DeclaredKeying": func() error { return errorOf(s.DeclaredKeying(ctx, "kind")) },
			"admin.Serve":    func() error { return admin.Serve(s) },
			"outbox.List":    func() error { return firstError(outbox.List(ctx, s, outbox.Filter{})) },
			"outbox.Retry":   func() error { return errorOf(outbox.Retry(ctx, s, outbox.Filter{})) },
			"outbox.Drop":    func() error { return errorOf(outbox.Drop(ctx, s, outbox.Filter{})) },
		},
	}
}

func errorOf[T any](_ T, err error) error { return err }

func firstError[T any](items iter.Seq2[T, error]) error {
	for _, err := range items {
		if err != nil {
			return err
		}
	}
	return nil
}

func TestRequireForetellsEveryCallThatAStoreRefuses(t *testing.T) {
	d := newShop(t)
	shared := d.replica(Options{}).Store
	file, err := onceward.Open(filepath.Join(t.TempDir(), "keys.db"), onceward.Options{Logger: shared.Options().Logger})
	d.NoError(err)
	defer file.Close()
	for kind, s := range map[string]*onceward.Store{"a file": file, "PostgreSQL": shared} {
		for ability, calls := range d.callsByAbility(s) {
			offered := ability == anyStore || (ability == onceward.PostgresTransactions) == (s == shared)
			if ability != anyStore {
				assert.Equal(t, offered, s.Require(ability) == nil, "ability %d on %s", ability, kind)
			}
			for name, call := range calls {
				if err := call(); offered {
					assert.NoError(t, err, "%s on %s", name, kind)
				} else {
					assert.ErrorIs(t, err, errors.ErrUnsupported, "%s on %s", name, kind)
				}
			}
		}
	}
	d.ErrorContains(shared.Require(onceward.FileTransactions), "postgres.DoTx")
	d.ErrorContains(file.Require(onceward.PostgresTransactions), "oncesql")
}

func TestTheOtherKindOfAddressIsRefusedAtTheStart(t *testing.T) {
	t.Parallel()
	_, err := onceward.Open("postgres://app:hunter2@localhost/shop", onceward.Options{})
	assert.ErrorContains(t, err, "postgres.Connect")
	assert.NotContains(t, err.Error(), "hunter2")
	_, err = Connect(t.Context(), filepath.Join(t.TempDir(), "keys.db"), Options{})
	assert.ErrorIs(t, err, onceward.ErrInvalid)
}
