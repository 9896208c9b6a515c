package torture

import (
	"bytes"
	"errors"
	"maps"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"slices"
)

const (
	// A disk writes a sector whole or not at all. The kernel dirties a page at a time.
	sectorSize = 512
	pageSize   = 4096
)

// A disk is a folder as the kernel and the hardware hold it between them. Programs
// see every change at once. A change is certain to outlive a power cut only when a
// flush that began after it has ended: of its file for data and size, and of its
// folder for a name. Until then any of them may be there without the others.
type disk struct {
	names, durableNames map[string]*inode
	// pending holds the changes that are not flushed, oldest first.
	pending []*change
	// calls numbers the calls that made changes.
	calls int
}

type inode struct{ cached, durable contents }

type contents struct {
	size int64
	// sectors leaves out those that are all zero. They are never modified.
	sectors map[int64][]byte
}

// A change is the least that reaches the disk at once: a sector, a size or a rename.
type change struct {
	call int

	file *inode
	// at is a sector's number, or with resize the new size.
	at     int64
	data   []byte
	resize bool
	// dropped marks a sector whose flush failed. Linux then holds it to be clean:
	// it can be read, but no later flush writes it.
	dropped bool

	folder string
	// names says what each name now stands for, which is nil for nothing.
	names map[string]*inode
}

func newDisk() *disk { return &disk{names: map[string]*inode{}, durableNames: map[string]*inode{}} }

func newInode() *inode {
	return &inode{contents{sectors: map[int64][]byte{}}, contents{sectors: map[int64][]byte{}}}
}

func (c *contents) apply(ch *change) {
	switch {
	case ch.resize:
		if ch.at < c.size {
			maps.DeleteFunc(c.sectors, func(n int64, _ []byte) bool { return n*sectorSize >= ch.at })
			if last, ok := c.sectors[ch.at/sectorSize]; ok {
				last = bytes.Clone(last)
				clear(last[ch.at%sectorSize:])
				c.sectors[ch.at/sectorSize] = last
			}
		}
		c.size = ch.at
	case ch.data == nil:
		delete(c.sectors, ch.at)
	default:
		c.sectors[ch.at] = ch.data
	}
}

func (c *contents) clone() contents { return contents{c.size, maps.Clone(c.sectors)} }

func rename(names map[string]*inode, ch *change) {
	for name, file := range ch.names {
		if names[name] = file; file == nil {
			delete(names, name)
		}
	}
}

func (d *disk) add(ch *change) {
	ch.call = d.calls
	d.pending = append(d.pending, ch)
	if ch.file != nil {
		ch.file.cached.apply(ch)
	}
	rename(d.names, ch)
}

func (d *disk) resize(file *inode, size int64) {
	d.calls++
	d.add(&change{file: file, resize: true, at: size})
}

func (d *disk) write(file *inode, offset int64, data []byte) {
	end := offset + int64(len(data))
	if end > file.cached.size {
		d.resize(file, end)
	}
	d.calls++
	var zeros [sectorSize]byte
	for at := offset / pageSize * pageSize; at < (end+pageSize-1)/pageSize*pageSize; at += sectorSize {
		sector := make([]byte, sectorSize)
		copy(sector, file.cached.sectors[at/sectorSize])
		if at < end && at+sectorSize > offset {
			copy(sector[max(offset-at, 0):], data[max(at-offset, 0):])
		}
		if bytes.Equal(sector, zeros[:]) {
			sector = nil
		}
		d.add(&change{file: file, at: at / sectorSize, data: sector})
	}
}

// name makes name stand for file, or for nothing, and at the same time removes the others.
func (d *disk) name(name string, file *inode, others ...string) {
	d.calls++
	ch := &change{folder: path.Dir(name), names: map[string]*inode{name: file}}
	for _, other := range others {
		ch.names[other] = nil
	}
	d.add(ch)
}

// flush ends a flush of a file, or else of a folder, that began after so many calls.
func (d *disk) flush(file *inode, folder string, calls int, failed bool) {
	d.pending = slices.DeleteFunc(d.pending, func(ch *change) bool {
		switch {
		case ch.call > calls || ch.file != file || ch.folder != folder:
			return false
		case failed:
			ch.dropped = ch.file != nil && !ch.resize
			return false
		case ch.dropped:
		case file != nil:
			file.durable.apply(ch)
		default:
			rename(d.durableNames, ch)
		}
		return true
	})
}

// A fate says which pending changes reached the disk before the power went.
type fate struct {
	name  string
	keeps func(*change) bool
}

var (
	nothingLands = fate{"nothing landed", func(*change) bool { return false }}
	namesLand    = fate{"only names landed", func(ch *change) bool { return ch.file == nil }}
	dataLands    = fate{"all but names landed", func(ch *change) bool { return ch.file != nil }}
)

func landsAfter(call int) fate {
	return fate{"later calls overtook earlier ones", func(ch *change) bool { return ch.call > call }}
}

// randomFate drops, reorders or tears.
func (d *disk) randomFate(rng *rand.Rand) fate {
	if len(d.pending) == 0 {
		return nothingLands
	}
	some := pick(rng, d.pending...)
	// Large writes must not crowd out a lone header's.
	first, last := d.pending[0].call, d.pending[len(d.pending)-1].call
	call := pick(rng, first, last, some.call)
	salt, odds := rng.Uint64(), pick(rng, 0.1, 0.5, 0.9)
	return pick(rng, nothingLands, namesLand, dataLands, landsAfter(call),
		fate{"one call was dropped", func(ch *change) bool { return ch.call != call }},
		fate{"one call alone landed", func(ch *change) bool { return ch.call == call }},
		fate{"calls landed in order, and the last was torn", func(ch *change) bool {
			return ch.call < some.call || ch.call == some.call && ch.at <= some.at
		}},
		fate{"some calls landed", func(ch *change) bool { return rand.New(rand.NewPCG(salt, uint64(ch.call))).Float64() < odds }},
		fate{"some sectors landed", func(*change) bool { return rng.Float64() < odds }},
	)
}

// afterPowerCut returns the disk as it would be found. It leaves d as it is.
func (d *disk) afterPowerCut(f fate) *disk {
	names := maps.Clone(d.durableNames)
	found := map[*inode]*inode{}
	find := func(file *inode) *inode {
		if found[file] == nil {
			found[file] = &inode{durable: file.durable.clone()}
		}
		return found[file]
	}
	for _, ch := range d.pending {
		if !f.keeps(ch) {
			continue
		}
		if rename(names, ch); ch.file != nil {
			find(ch.file).durable.apply(ch)
		}
	}
	for name, file := range names {
		file = find(file)
		// Sectors that landed past a size that did not are no part of the file.
		size := file.durable.size
		file.durable.size++
		file.durable.apply(&change{resize: true, at: size})
		file.cached, names[name] = file.durable.clone(), file
	}
	return &disk{names: names, durableNames: maps.Clone(names)}
}

func (c *contents) bytes() []byte {
	b := make([]byte, c.size)
	for n, sector := range c.sectors {
		copy(b[n*sectorSize:], sector)
	}
	return b
}

// save replaces a real folder with what programs see on the disk.
func (d *disk) save(dir string) error {
	err := errors.Join(os.RemoveAll(dir), os.MkdirAll(filepath.Join(dir, backupFolder), 0o700))
	saved := map[*inode]string{}
	for name, file := range d.names {
		name = filepath.Join(dir, name)
		if other, linked := saved[file]; linked {
			err = errors.Join(err, os.Link(other, name))
		} else {
			saved[file], err = name, errors.Join(err, os.WriteFile(name, file.cached.bytes(), 0o600))
		}
	}
	return err
}
