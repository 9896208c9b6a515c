// Package logonce keeps a fault that every tick or request meets from flooding the log.
package logonce

import (
	"sync"
	"time"

	"github.com/onceward/onceward/driver"
)

const (
	// repeatAfter is how long a lasting fault goes before it is logged again.
	repeatAfter = 10 * time.Minute
	// maxFaults bounds the different faults that are logged in that time.
	maxFaults = 256
)

// Faults remembers what was logged lately. The zero value is ready to use.
type Faults struct {
	mu    sync.Mutex
	until driver.Time
	texts map[string]bool
}

// IsNew reports whether a fault should be logged, and remembers it if so.
func (f *Faults) IsNew(text string, now driver.Time) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if now >= f.until {
		f.until, f.texts = now.Add(repeatAfter), map[string]bool{}
	}
	if f.texts[text] || len(f.texts) >= maxFaults {
		return false
	}
	f.texts[text] = true
	return true
}
