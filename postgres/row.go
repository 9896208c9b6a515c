package postgres

import (
	"encoding/binary"
	"hash/crc32"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward/driver"
)

const (
	// leased is true of a row r of records whose lease is live.
	leased = `EXISTS (SELECT FROM onceward.leases WHERE id = r.lease AND ` + live + `)`
	// columns are what eachRow reads of a row r of records.
	columns = `r.scope, r.key, r.revision, r.state, r.since, r.due, r.checksum, r.data, r.state = 1 AND NOT ` + leased
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// checksum covers what a replay depends on, because a server need not check its own
// pages, and anybody with a SQL prompt can edit a row. It is part of the schema.
func checksum(row *driver.Row) int32 {
	head := binary.BigEndian.AppendUint16(make([]byte, 0, 128), uint16(len(row.Scope)))
	head = binary.BigEndian.AppendUint16(head, uint16(len(row.Key)))
	head = append(append(append(head, byte(row.State)), row.Scope...), row.Key...)
	return int32(crc32.Update(crc32.Checksum(head, castagnoli), castagnoli, row.Data))
}

// eachRow passes on the rows of a statement that selects columns, with Damage set
// on those that fail their checksum. Any further columns are scanned into extra.
func eachRow(rows pgx.Rows, each func(driver.Row), extra ...any) error {
	var (
		scope, key, data     []byte
		revision, since, due int64
		state                int16
		sum                  int32
		orphaned             bool
	)
	targets := append([]any{&scope, &key, &revision, &state, &since, &due, &sum, &data, &orphaned}, extra...)
	_, err := pgx.ForEachRow(rows, targets, func() error {
		row := driver.Row{
			ID: driver.ID{Scope: string(scope), Key: string(key)}, Revision: uint64(revision), State: driver.State(state),
			Since: driver.Time(since), Due: driver.Time(due), Data: data, Orphaned: orphaned,
		}
		if checksum(&row) != sum {
			row.Damage = driver.Damaged(row.ID, "the record fails its checksum")
		}
		each(row)
		return nil
	})
	return err
}

// keysOf returns the scopes and the keys as two arrays.
func keysOf(ids []driver.ID) (scopes, keys [][]byte) {
	scopes, keys = make([][]byte, len(ids)), make([][]byte, len(ids))
	for i, id := range ids {
		scopes[i], keys[i] = []byte(id.Scope), []byte(id.Key)
	}
	return scopes, keys
}
