package journal

import (
	"cmp"
	"slices"
	"strings"

	"github.com/onceward/onceward/internal/storage"
)

// Step is one commit of a checkpoint. Each part must do no harm if it is done again.
//
// A base keeps the rows that are not running in order of due time, and finds them
// through an index in order of key. Steps take each in its own order, so that a
// checkpoint writes every page about once.
type Step struct {
	// Drop and Put remove and add rows that are not running, and leave the index alone.
	Drop []Version
	Put  []*Change
	// Link brings the index and the running rows up to date.
	Link []*Change
	// Postpone, if not zero, lets the base set so many new keys aside, to index them in a
	// larger batch. Such a step is the exception: it is done only once.
	Postpone int
	// Seq is the last frame of the checkpoint.
	Seq uint64
	// Head is set on the last step.
	Head *Head
}

func compareIDs(a, b storage.ID) int {
	if a.Scope != b.Scope {
		return strings.Compare(a.Scope, b.Scope)
	}
	return strings.Compare(a.Key, b.Key)
}

// ranked lets a sort compare most changes without touching them, which would miss the cache.
type ranked struct {
	major, minor uint64
	change       *Change
}

func compareRanks(a, b ranked) int {
	switch {
	case a.major != b.major:
		return cmp.Compare(a.major, b.major)
	case a.minor != b.minor:
		return cmp.Compare(a.minor, b.minor)
	}
	return compareIDs(a.change.ID, b.change.ID)
}

func bySlot(v Version, c *Change) ranked { return ranked{uint64(v.Due), v.Revision, c} }

// byKey is the order of IDs. The start of a key counts only if that of its scope is the whole.
func byKey(c *Change) ranked {
	var scope, key [8]byte
	if copy(scope[:], c.Scope) < len(scope) {
		copy(key[:], c.Key)
	}
	return ranked{bigEndian.Uint64(scope[:]), bigEndian.Uint64(key[:]), c}
}

// plan divides a frozen generation into steps. Only a busy store's postpone anything.
func (l Limits) plan(g *generation, busy bool) []*Step {
	var drops []ranked
	puts, links := make([]ranked, 0, len(g.changes)), make([]ranked, 0, len(g.changes))
	for _, c := range g.changes {
		if c.Was.State > storage.Running {
			drops = append(drops, bySlot(c.Was, c))
		}
		if c.State > storage.Running {
			puts = append(puts, bySlot(c.version(), c))
		}
		if c.State != storage.Absent || c.Was.State != storage.Absent {
			links = append(links, byKey(c))
		}
	}
	for _, list := range [...][]ranked{drops, puts, links} {
		slices.SortFunc(list, compareRanks)
	}

	postpone := 0
	if busy && len(links) >= l.LinksADrop*len(drops) {
		postpone = l.Postpone * len(links)
	}

	steps, used := []*Step{{Seq: g.seq}}, 0
	fit := func(bytes int) *Step {
		if used += bytes; used > l.StepBytes && used > bytes {
			steps, used = append(steps, &Step{Seq: g.seq}), bytes
		}
		return steps[len(steps)-1]
	}
	key := l.StepBytes / l.StepKeys
	for _, r := range drops {
		s := fit(key / 4)
		s.Drop = append(s.Drop, r.change.Was)
	}
	for _, r := range puts {
		s := fit(int(storedOf(r.change)))
		s.Put = append(s.Put, r.change)
	}
	for _, r := range links {
		c, bytes := r.change, key
		if c.State == storage.Running {
			bytes += len(c.Data)
		}
		s := fit(bytes)
		s.Link, s.Postpone = append(s.Link, c), postpone
	}
	steps[len(steps)-1].Head = &g.head
	return steps
}
