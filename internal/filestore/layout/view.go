package layout

import (
	"bytes"
	"iter"
	"slices"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/filestore/chain"
)

// View shows the spaces of a snapshot of the file, under edits that it lacks. What is written
// to a view only joins its own edits, so to drop the view is to roll back.
type View struct {
	Tx *bbolt.Tx
	// Skipped is the most deleted keys that one search has had to pass.
	Skipped int

	// layers has the newest edits first. Those are own, once there are any.
	layers []*Edits
	own    *Edits
	chains [SpaceHeader]*chain.Chain
	// vacant is the last run of deleted keys that a search passed, so that a loop
	// which deletes the first key again and again does not pass them all each time.
	vacant span
}

// span is the keys of a space from one key up to, and not including, another.
type span struct {
	space    Space
	from, to string
}

func (s span) has(space Space, key string) bool {
	return s.space == space && s.from <= key && key < s.to
}

// NewView takes the newest edits first. They must not change while the view is in use.
func NewView(tx *bbolt.Tx, layers ...*Edits) *View { return &View{Tx: tx, layers: layers} }

// Edits returns what was written to the view, in order of key.
func (v *View) Edits() []*Edit { return List(v.own) }

// Discard forgets what was written to the view.
func (v *View) Discard() {
	if v.own != nil {
		v.own, v.layers, v.vacant = nil, v.layers[1:], span{}
	}
}

// Write adds an edit.
func (v *View) Write(e *Edit) {
	if v.own == nil {
		v.own = NewEdits()
		v.layers = append([]*Edits{v.own}, v.layers...)
	}
	if !e.Deleted && v.vacant.has(e.Space, e.Key) {
		v.vacant = span{}
	}
	Merge(v.own, e)
}

// chain returns a space's chain, or nil for one that the file's format lacks. With a nil error, that is certain.
func (v *View) chain(space Space) (*chain.Chain, error) {
	if v.chains[space] != nil {
		return v.chains[space], nil
	}
	name := space.bucket()
	if b := v.Tx.Bucket(name); b != nil {
		v.chains[space] = new(chain.Open(b, name).Kept())
		return v.chains[space], nil
	}
	// Damage to the list of buckets can hide one after Open has seen it.
	var f Format
	isName := func(required []byte) bool { return bytes.Equal(required, name) }
	if GetHeader(v.Tx, FormatKey, &f) != nil || slices.ContainsFunc(f.Buckets(), isName) {
		return nil, chain.ErrBroken
	}
	return nil, nil
}

// Get returns the payload under a key. With a nil error, not found is certain.
func (v *View) Get(space Space, key []byte) (payload []byte, found bool, err error) {
	probe := &Edit{Space: space, Key: string(key)}
	for _, layer := range v.layers {
		if e, ok := layer.Get(probe); ok {
			return bytes.Clone(e.Payload), !e.Deleted, nil // the caller must not be able to change an edit
		}
	}
	if space == SpaceHeader {
		payload, err = optionalHeader(v.Tx, key)
		return payload, payload != nil, err
	}
	c, err := v.chain(space)
	if c == nil {
		return nil, false, err
	}
	return c.Get(key)
}

// ceilingEdit returns the newest edit of the first edited key at or after key, or nil.
func (v *View) ceilingEdit(space Space, key string) (nearest *Edit) {
	probe := &Edit{Space: space, Key: key}
	for _, layer := range v.layers {
		layer.AscendGreaterOrEqual(probe, func(e *Edit) bool {
			if e.Space == space && (nearest == nil || e.Key < nearest.Key) {
				nearest = e
			}
			return false
		})
	}
	return nearest
}

// editBelow returns the newest edit of the last edited key before key, or nil.
func (v *View) editBelow(space Space, key string) (nearest *Edit) {
	probe := &Edit{Space: space, Key: key}
	for _, layer := range v.layers {
		layer.DescendLessOrEqual(probe, func(e *Edit) bool {
			if e.Space == space && e.Key != key && (nearest == nil || e.Key > nearest.Key) {
				nearest = e
			}
			return e.Space == space && e.Key == key
		})
	}
	return nearest
}

func (e *Edit) entry() chain.Entry {
	return chain.Entry{Key: []byte(e.Key), Payload: bytes.Clone(e.Payload)}
}

// Ceiling returns the first entry at or after from. Its key is nil if it is certain that
// there is none with the prefix. It panics at a page that cannot be read.
func (v *View) Ceiling(space Space, prefix, from []byte) (chain.Entry, error) {
	c, err := v.chain(space)
	if err != nil {
		return chain.Entry{}, err
	}
	passed := span{space, string(from), string(from)}
	if v.vacant.has(space, passed.from) {
		passed = v.vacant
	}
	for skipped := 1; ; skipped++ {
		var next chain.Entry
		if c != nil {
			next = c.Ceiling([]byte(passed.to))
		}
		if next.Gap {
			return chain.Entry{}, chain.ErrBroken
		}
		deleted := false
		if e := v.ceilingEdit(space, passed.to); e != nil && (len(next.Key) == 0 || e.Key <= string(next.Key)) {
			next, deleted = e.entry(), e.Deleted
		}
		if len(next.Key) == 0 || !bytes.HasPrefix(next.Key, prefix) {
			return chain.Entry{}, nil
		}
		if !deleted {
			return next, nil
		}
		passed.to = string(next.Key) + "\x00"
		v.vacant, v.Skipped = passed, max(v.Skipped, skipped)
	}
}

// Below is Ceiling for the last entry before a key.
func (v *View) Below(space Space, prefix, key []byte) (chain.Entry, error) {
	c, err := v.chain(space)
	if err != nil {
		return chain.Entry{}, err
	}
	passed := span{space, string(key), string(key)}
	if v.vacant.space == space && v.vacant.from < passed.to && passed.to <= v.vacant.to {
		passed = v.vacant
	}
	for skipped := 1; ; skipped++ {
		var prev chain.Entry
		if c != nil {
			prev = c.Below([]byte(passed.from))
		}
		if prev.Gap {
			return chain.Entry{}, chain.ErrBroken
		}
		deleted := false
		if e := v.editBelow(space, passed.from); e != nil && e.Key >= string(prev.Key) {
			prev, deleted = e.entry(), e.Deleted
		}
		if len(prev.Key) == 0 || !bytes.HasPrefix(prev.Key, prefix) {
			return chain.Entry{}, nil
		}
		if !deleted {
			return prev, nil
		}
		passed.from = string(prev.Key)
		v.vacant, v.Skipped = passed, max(v.Skipped, skipped)
	}
}

// Entries is a chain in the file, or one as a View shows it. The methods are those of chain.Chain.
type Entries interface {
	Get(key []byte) (payload []byte, found bool, err error)
	Put(key, payload []byte) error
	Delete(key []byte) error
	From(key []byte) iter.Seq[chain.Entry]
}

// viewed is one space of a view.
type viewed struct {
	view  *View
	space Space
}

func (s viewed) Get(key []byte) ([]byte, bool, error) { return s.view.Get(s.space, key) }

func (s viewed) Put(key, payload []byte) error {
	_, found, err := s.Get(key)
	if err == nil {
		s.view.Write(&Edit{Space: s.space, Key: string(key), Payload: payload, Adds: !found})
	}
	return err
}

func (s viewed) Delete(key []byte) error {
	if _, found, _ := s.Get(key); !found {
		return chain.ErrBroken
	}
	s.view.Write(&Edit{Space: s.space, Key: string(key), Deleted: true})
	return nil
}

func (s viewed) From(key []byte) iter.Seq[chain.Entry] {
	return func(yield func(chain.Entry) bool) {
		v, gap, skipped := s.view, false, 0
		c, err := v.chain(s.space)
		if c == nil {
			yield(chain.Entry{Gap: err != nil})
			return
		}
		edit := v.ceilingEdit(s.space, string(key))
		for stored := range c.From(key) {
			// A gap in the file goes with the first entry that is shown after it.
			gap = gap || stored.Gap
			end, hidden := len(stored.Key) == 0, false
			for ; edit != nil && (end || edit.Key <= string(stored.Key)); edit = v.ceilingEdit(s.space, edit.Key+"\x00") {
				hidden = edit.Key == string(stored.Key)
				if edit.Deleted {
					skipped++
					v.Skipped = max(v.Skipped, skipped)
					continue
				}
				shown := edit.entry()
				shown.Gap, gap = gap, false
				if !yield(shown) {
					return
				}
			}
			if hidden {
				continue
			}
			stored.Gap, gap = stored.Gap || gap, false
			if !yield(stored) {
				return
			}
		}
	}
}

// Holder returns who holds the constraint under a key, or "" if it is certain to be free.
func (v *View) Holder(key []byte) (string, error) {
	payload, found, err := v.Get(SpaceUnique, key)
	if !found {
		return "", err
	}
	holder, ok := Unseal(key, payload)
	if !ok || len(holder) == 0 {
		return "", errChecksum
	}
	return string(holder), nil
}

// SetHolder gives the constraint under a key to holder, or frees it if that is empty.
func (v *View) SetHolder(key []byte, holder string) error {
	if holder == "" {
		return viewed{v, SpaceUnique}.Delete(key)
	}
	return viewed{v, SpaceUnique}.Put(key, sealed(key, []byte(holder)))
}

// HasConstraints reports whether any constraint may be held.
func (v *View) HasConstraints() bool {
	first, err := v.Ceiling(SpaceUnique, nil, nil)
	return first.Key != nil || err != nil
}

// WriteValue gives a key of the application's data the parts, joined and behind their crc.
func (v *View) WriteValue(key []byte, adds bool, parts ...[]byte) {
	v.Write(&Edit{Space: SpaceValues, Key: string(key), Payload: sealed(key, parts...), Adds: adds})
}
