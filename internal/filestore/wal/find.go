package wal

import (
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/layout"
)

// WithKey returns the IDs in the overlay that have a key. Their rows may since have been deleted.
func (j *Journal) WithKey(key string) (ids []driver.ID) {
	for _, set := range []driver.Set{driver.AllRunning, driver.RestByKey} {
		for _, list := range j.view(set).lists {
			for _, d := range list {
				if d.change.Key == key {
					ids = append(ids, d.change.ID)
				}
			}
		}
	}
	return ids
}

// AfterID returns the Query.After with which Scan goes on from an ID, by key.
func AfterID(id driver.ID) []byte { return appendChange(nil, &layout.Change{Row: driver.Row{ID: id}}) }
