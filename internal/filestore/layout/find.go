package layout

import (
	"bytes"

	"github.com/onceward/onceward/driver"
)

// KeySearch looks for one key in a range of scopes: those after After, and up to Last.
type KeySearch struct {
	Key, After string
	// Absent, if set, saves the look-up of an ID that is known not to be in the file.
	Absent func(driver.ID) bool
	// Last is set by Find. It is empty if the range has no end.
	Last string
	// Scopes may have the key. They are in no order, and may repeat.
	Scopes []string
}

// Consider adds the ID's scope, if the ID is one that is sought.
func (s *KeySearch) Consider(id driver.ID) {
	if id.Key == s.Key && id.Scope > s.After && !s.beyond(id.Scope) {
		s.Scopes = append(s.Scopes, id.Scope)
	}
}

func (s *KeySearch) beyond(scope string) bool { return s.Last != "" && scope > s.Last }

// Find searches up to limit scopes, in all three places where a key can be.
func (t *Table) Find(s *KeySearch, limit int) error {
	err := t.findInScopes(s, limit)
	if err == nil {
		err = t.findPending(s)
	}
	if err == nil {
		err = t.findRunning(s)
	}
	return damageOf(driver.ID{}, err)
}

func (t *Table) findInScopes(s *KeySearch, limit int) error {
	for name, err := range t.chain(NamesBucket).Keys(successor([]byte(s.After))) {
		if err != nil {
			return err
		}
		id := driver.ID{Scope: string(name), Key: s.Key}
		if (s.Absent == nil || !s.Absent(id)) && t.mayHave(id) {
			s.Scopes = append(s.Scopes, id.Scope)
		}
		limit--
		if limit == 0 {
			s.Last = id.Scope
			break
		}
	}
	return nil
}

// mayHave looks in the ID's scope. It takes damage for the row, a read of which then reports it.
func (t *Table) mayHave(id driver.ID) bool {
	found := false
	index, err := t.scope(id.Scope)
	if index != nil {
		_, found, err = index.Get(t.scopeKey(id))
	}
	return found || err != nil
}

// findPending skips from the key's place in one scope to its place in the next.
func (t *Table) findPending(s *KeySearch) error {
	index, err := t.pending()
	if index == nil {
		return err
	}
	placeIn := func(scope string) []byte { return appendPendingKey(nil, driver.ID{Scope: scope, Key: s.Key}) }
	for from := placeIn(s.After + "\x00"); ; {
		entries, next, err := index.From(from)
		if err != nil {
			return err
		}
		var last driver.ID
		for _, e := range entries {
			last = ParsePendingKey(e.Key)
			s.Consider(last)
		}
		if next == nil || s.beyond(last.Scope) {
			return nil
		}
		from = placeIn(last.Scope)
		if last.Key >= s.Key {
			from = placeIn(last.Scope + "\x00")
		}
		if len(entries) == 0 || bytes.Compare(from, next) < 0 {
			from = next
		}
	}
}

func (t *Table) findRunning(s *KeySearch) error {
	for key, err := range t.running().Keys(nil) {
		if err != nil {
			return err
		}
		id, _, _ := CutID(key)
		s.Consider(id)
	}
	return nil
}
