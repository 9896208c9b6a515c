package oncesql

import (
	"context"
	"database/sql"
	"slices"
	"time"

	"github.com/onceward/onceward"
)

const (
	cleanEvery = time.Minute
	// cleanRows are looked at together, and cleanTxRows of them are changed in one transaction.
	cleanRows   = 50_000
	cleanTxRows = 500
	// lookAgainAfter is how long a row whose record is not settled is passed over.
	lookAgainAfter = time.Hour
)

func (a *attachment) cleanIfDue(ctx context.Context) error {
	a.cleaning.Lock()
	defer a.cleaning.Unlock()
	now := a.store.Driver().Now()
	if now < a.nextCleaning {
		return nil
	}
	a.nextCleaning = now.Add(cleanEvery)
	stores, err := a.store.IDs(ctx)
	if err != nil {
		return err
	}
	for _, store := range stores {
		for more := true; more; {
			if more, err = a.clean(ctx, store); err != nil {
				return err
			}
		}
	}
	return nil
}

// clean deletes some of a store's rows that are due and whose records are settled, and reports whether there may be more.
func (a *attachment) clean(ctx context.Context, store string) (more bool, err error) {
	now := a.now().Unix()
	due, err := a.dueRows(ctx, store, now)
	if err != nil || len(due) == 0 {
		return false, err
	}
	// A record is stored before its row is written. So if it is not settled, a list made after the rows were read has it.
	needed, err := a.unsettled(ctx)
	if err != nil {
		return false, err
	}
	for batch := range slices.Chunk(due, cleanTxRows) {
		var kept, spent []string
		for _, id := range batch {
			if needed[id] {
				kept = append(kept, id)
			} else {
				spent = append(spent, id)
			}
		}
		// A row that has been written since it was read is no longer due.
		err := a.maintain(ctx, func(ctx context.Context, tx *sql.Tx) error {
			if err := execIn(ctx, &a.database, tx, `UPDATE {receipts} SET due = ? WHERE due <= ? AND id IN`, kept, a.dueAfter(lookAgainAfter), now); err != nil {
				return err
			}
			// Where there was another attempt, that may be paused. The result goes, and a bar stays.
			if err := execIn(ctx, &a.database, tx, `UPDATE {receipts} SET state = 'barred', result = NULL, bars = bars + 1, due = ?
				WHERE due <= ? AND bars > 0 AND state <> 'barred' AND id IN`, spent, a.dueAfter(barRetention), now); err != nil {
				return err
			}
			return execIn(ctx, &a.database, tx, `DELETE FROM {receipts} WHERE due <= ? AND id IN`, spent, now)
		})
		if err != nil {
			return false, err
		}
	}
	return len(due) == cleanRows, nil
}

func (a *attachment) dueRows(ctx context.Context, store string, now int64) (ids []string, err error) {
	rows, err := a.db.QueryContext(ctx, a.sql(`SELECT id FROM {receipts} WHERE store = ? AND due <= ? ORDER BY due LIMIT ?`), store, now, cleanRows)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for rows.Next() {
		var id string
		if err := rows.Scan(&id); err != nil {
			return nil, err
		}
		ids = append(ids, id)
	}
	return ids, rows.Err()
}

// unsettled returns the IDs of the rows whose records are running, unknown or unfinished. It lists
// them in the order in which a record passes through those, so one that moves on is not missed.
func (a *attachment) unsettled(ctx context.Context) (map[string]bool, error) {
	ids := map[string]bool{}
	for _, filter := range []onceward.Filter{{State: onceward.StateRunning}, {State: onceward.StateUnknown}, {Unfinished: true}} {
		for rec, err := range a.store.List(ctx, filter) {
			if err != nil {
				return nil, err // a record that cannot be read may need any receipt
			}
			if a.isNamedBy(rec.Reconciler) {
				ids[receiptID(rec.Reconciler, rec.OperationID, "")] = true
			}
			for _, step := range rec.Steps {
				if a.isNamedBy(step.Reconciler) {
					ids[receiptID(step.Reconciler, rec.OperationID, step.Name)] = true
				}
			}
		}
	}
	return ids, nil
}
