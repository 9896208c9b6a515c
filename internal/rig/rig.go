// Package rig opens a store in a file under a test's control. Package oncetest is built on it.
package rig

import (
	"sync"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore"
)

// Manual is a driver.Scheduler whose tasks run only in Tick.
type Manual struct {
	mu    sync.Mutex
	tasks []func()
}

// Schedule implements driver.Scheduler.
func (m *Manual) Schedule(task func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.tasks = append(m.tasks, task)
}

// Tick does one round of all background work, and returns when it is done.
func (m *Manual) Tick() {
	m.mu.Lock()
	tasks := m.tasks
	m.mu.Unlock()
	for _, task := range tasks {
		task()
	}
}

// File is a store's file with manual background work. A wrapper embeds it, and so keeps all its abilities.
type File struct {
	*filestore.Store
	Manual
}

// Open opens a store whose background work runs only in the file's Tick. wrap may be nil.
func Open(path string, opts onceward.Options, tuning filestore.Options, wrap func(*File) driver.Driver) (*onceward.Store, *File, error) {
	file := &File{}
	store, err := onceward.OpenDriver(func(config driver.Config) (_ driver.Driver, err error) {
		if file.Store, err = filestore.Open(path, config, tuning); err != nil {
			return nil, err
		}
		if wrap != nil {
			return wrap(file), nil
		}
		return file, nil
	}, opts)
	if err == nil {
		file.Schedule(file.WakeRelay) // its timer knows nothing of a clock that was moved
	}
	return store, file, err
}
