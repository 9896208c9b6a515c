package wal

import (
	"cmp"
	"slices"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/layout"
)

// ranked lets a sort compare most changes without touching them, which would miss the cache.
type ranked struct {
	major, minor uint64
	change       *layout.Change
}

func compareRanks(a, b ranked) int {
	switch {
	case a.major != b.major:
		return cmp.Compare(a.major, b.major)
	case a.minor != b.minor:
		return cmp.Compare(a.minor, b.minor)
	}
	return a.change.Compare(b.change.ID)
}

func bySlot(v layout.Version, c *layout.Change) ranked { return ranked{uint64(v.Due), v.Revision, c} }

// byKey is the order of IDs. The start of a key counts only if that of its scope is the whole.
func byKey(c *layout.Change) ranked {
	var scope, key [8]byte
	if len(c.Scope) < len(scope) {
		copy(key[:], c.Key)
	}
	// The length keeps a scope apart from one that only adds zero bytes to it.
	copy(scope[:], c.Scope)
	scope[len(scope)-1] = byte(min(len(c.Scope), len(scope)))
	return ranked{bigEndian.Uint64(scope[:]), bigEndian.Uint64(key[:]), c}
}

// plan divides a frozen generation into steps. Only those of a busy store add to the pending index.
func (l Limits) plan(g *generation, busy bool) []*layout.Step {
	var drops []ranked
	puts, links := make([]ranked, 0, len(g.changes)), make([]ranked, 0, len(g.changes))
	for _, c := range g.changes {
		if c.Was.State > driver.Running {
			drops = append(drops, bySlot(c.Was, c))
		}
		if c.State > driver.Running {
			puts = append(puts, bySlot(c.Version(), c))
		}
		if c.State != driver.Absent || c.Was.State != driver.Absent {
			links = append(links, byKey(c))
		}
	}
	for _, list := range [...][]ranked{drops, puts, links} {
		slices.SortFunc(list, compareRanks)
	}

	maxPending := 0
	if busy && len(links) >= l.LinksPerDrop*len(drops) {
		maxPending = l.PendingGenerations * len(links)
	}

	steps, used := []*layout.Step{{Seq: g.seq}}, 0
	fit := func(bytes int) *layout.Step {
		used += bytes
		if used > l.StepBytes && used > bytes {
			steps, used = append(steps, &layout.Step{Seq: g.seq}), bytes
		}
		return steps[len(steps)-1]
	}
	key := l.StepBytes / l.StepKeys
	for _, r := range drops {
		s := fit(key / 4)
		s.Drop = append(s.Drop, r.change.Was)
	}
	for _, r := range puts {
		s := fit(int(StoredSize(&r.change.Row)))
		s.Put = append(s.Put, r.change)
	}
	for _, r := range links {
		c, bytes := r.change, key
		if c.State == driver.Running {
			bytes += len(c.Data)
		}
		s := fit(bytes)
		s.Link, s.MaxPending, s.Links = append(s.Link, c), maxPending, len(links)
	}
	steps[len(steps)-1].Head = &g.head
	return steps
}

// halves returns two steps that together do what s does, in the same order.
func halves(s *layout.Step) (first, second *layout.Step) {
	n := s.Rows() / 2
	drops := min(n, len(s.Drop))
	puts := min(n-drops, len(s.Put))
	links := n - drops - puts
	first = &layout.Step{Drop: s.Drop[:drops], Put: s.Put[:puts], Link: s.Link[:links], MaxPending: s.MaxPending, Links: s.Links, Seq: s.Seq}
	second = &layout.Step{Drop: s.Drop[drops:], Put: s.Put[puts:], Link: s.Link[links:], MaxPending: s.MaxPending, Links: s.Links, Seq: s.Seq, Head: s.Head}
	return first, second
}
