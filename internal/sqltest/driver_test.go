//go:build linux

package sqltest

import (
	"context"
	"database/sql/driver"
	"errors"
	"strings"
	"sync/atomic"
)

// faults is a connector for a real driver, through which a test interferes with transactions.
type faults struct {
	driver  driver.Driver
	address string
	// beforeBegin runs once, before the next transaction begins.
	beforeBegin atomic.Pointer[func()]
	// atCommit runs once, in place of the next commit of an effect.
	atCommit atomic.Pointer[func(driver.Tx) error]
	// down fails every new transaction.
	down atomic.Bool
}

var errCut = errors.New("the connection was cut")

func (f *faults) onBegin(fn func())                 { f.beforeBegin.Store(&fn) }
func (f *faults) onCommit(fn func(driver.Tx) error) { f.atCommit.Store(&fn) }

// loseAnswer has the next commit of an effect fail, after it has or has not reached the database.
// With stayDown, no transaction begins after it.
func (f *faults) loseAnswer(commits, stayDown bool) {
	f.onCommit(func(tx driver.Tx) error {
		f.down.Store(stayDown)
		if commits {
			return errors.Join(errCut, tx.Commit())
		}
		return errors.Join(errCut, tx.Rollback())
	})
}

func (f *faults) Driver() driver.Driver { return f.driver }

func (f *faults) Connect(context.Context) (driver.Conn, error) {
	conn, err := f.driver.Open(f.address)
	if err != nil {
		return nil, err
	}
	return &faultyConn{realConn: conn.(realConn), faults: f}, nil
}

type realConn interface {
	driver.Conn
	driver.ConnBeginTx
	driver.ExecerContext
	driver.QueryerContext
}

type faultyConn struct {
	realConn
	faults    *faults
	hasEffect bool
}

func (c *faultyConn) ResetSession(ctx context.Context) error {
	if resetter, ok := c.realConn.(driver.SessionResetter); ok {
		return resetter.ResetSession(ctx)
	}
	return nil
}

func (c *faultyConn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	c.hasEffect = c.hasEffect || strings.HasPrefix(query, insertEffect)
	return c.realConn.ExecContext(ctx, query, args)
}

func (c *faultyConn) BeginTx(ctx context.Context, opts driver.TxOptions) (driver.Tx, error) {
	if c.faults.down.Load() {
		return nil, errCut
	}
	if fn := c.faults.beforeBegin.Swap(nil); fn != nil {
		(*fn)()
	}
	c.hasEffect = false
	tx, err := c.realConn.BeginTx(ctx, opts)
	return faultyTx{tx, c}, err
}

type faultyTx struct {
	driver.Tx
	conn *faultyConn
}

func (t faultyTx) Commit() error {
	if t.conn.hasEffect {
		if fn := t.conn.faults.atCommit.Swap(nil); fn != nil {
			return (*fn)(t.Tx)
		}
	}
	return t.Tx.Commit()
}
