//go:build guest && linux

package torture

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
)

// guestBlockSize is the unit that the guest's disk writes whole or not at all. A longer write can tear.
const guestBlockSize = 4096

// A blockMap is the contents of a disk. A block that it lacks is zeros, and none is changed in place.
type blockMap map[int64][]byte

func blockMapOf(image []byte) blockMap {
	blocks := blockMap{}
	for n := range len(image) / guestBlockSize {
		block := image[n*guestBlockSize:][:guestBlockSize]
		if slices.ContainsFunc(block, func(b byte) bool { return b != 0 }) {
			blocks[int64(n)] = slices.Clone(block)
		}
	}
	return blocks
}

type blockWrite struct {
	block int64
	data  []byte
}

// A guestDisk is a disk with a volatile write cache. It acknowledges each write at once, and only
// a flush makes the write durable.
//
// From a power cut until release it answers nothing, so the guest learns of no flush that did not
// happen. It then answers again so that the guest can unmount, and powerOn throws that away.
type guestDisk struct {
	size int64

	mu       sync.Mutex
	released *sync.Cond
	// visible is what reads get: durable with every write of unflushed applied.
	visible, durable blockMap
	unflushed        []blockWrite
	// flushesLeft counts down to the flush at which the power goes. Zero is never.
	flushesLeft int
	// off is closed when the power goes.
	off        chan struct{}
	isOff      bool
	unanswered bool
}

func newGuestDisk(size int64, contents blockMap) *guestDisk {
	d := &guestDisk{size: size}
	d.released = sync.NewCond(&d.mu)
	d.replace(contents)
	return d
}

// replace gives a disk that is not mounted other contents, and power.
func (d *guestDisk) replace(contents blockMap) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.visible, d.durable, d.unflushed = maps.Clone(contents), maps.Clone(contents), nil
	d.flushesLeft, d.off, d.isOff = 0, make(chan struct{}), false
}

// cutAtFlush has the power go as the nth flush from now arrives. The channel is then closed.
func (d *guestDisk) cutAtFlush(n int) <-chan struct{} {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.flushesLeft = n
	return d.off
}

// cut has the power go now, unless it has gone.
func (d *guestDisk) cut() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.cutLocked()
}

func (d *guestDisk) cutLocked() {
	if !d.isOff {
		d.isOff, d.unanswered = true, true
		close(d.off)
	}
}

func (d *guestDisk) release() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.unanswered = false
	d.released.Broadcast()
}

// powerOn leaves what was flushed before the cut, and each block written since with a given chance.
// It returns how many of those blocks are lost.
func (d *guestDisk) powerOn(rng *rand.Rand, chance float64) (lost int) {
	d.mu.Lock()
	left := d.durable
	for _, w := range d.unflushed {
		if rng.Float64() < chance {
			left[w.block] = w.data
		} else {
			lost++
		}
	}
	d.mu.Unlock()
	d.replace(left)
	return lost
}

// The protocol is NBD, with the old style of greeting, which needs no negotiation.
const (
	nbdGreeting   = "NBDMAGIC\x00\x00\x42\x02\x81\x86\x12\x53"
	nbdHasFlags   = 1 << 0
	nbdTakesFlush = 1 << 2
	nbdReplyMagic = 0x67446698

	nbdRead, nbdWrite, nbdDisconnect, nbdFlush = 0, 1, 2, 3
)

type nbdRequest struct {
	Magic          uint32
	Flags, Command uint16
	Cookie         uint64
	Offset         int64
	Length         uint32
}

// serve answers one request at a time until the client has gone.
func (d *guestDisk) serve(conn net.Conn) error {
	greeting := binary.BigEndian.AppendUint64([]byte(nbdGreeting), uint64(d.size))
	greeting = binary.BigEndian.AppendUint32(greeting, nbdHasFlags|nbdTakesFlush)
	if _, err := conn.Write(append(greeting, make([]byte, 124)...)); err != nil {
		return err
	}
	in := bufio.NewReaderSize(conn, 64<<10)
	for {
		var r nbdRequest
		if err := binary.Read(in, binary.BigEndian, &r); err != nil || r.Command == nbdDisconnect {
			return err
		}
		aligned := r.Offset%guestBlockSize == 0 && r.Length%guestBlockSize == 0
		if r.Command > nbdFlush || r.Flags != 0 || r.Command == nbdWrite && !aligned {
			return fmt.Errorf("the disk does not take the request %+v", r)
		}
		data := make([]byte, r.Length)
		if r.Command == nbdWrite {
			if _, err := io.ReadFull(in, data); err != nil {
				return err
			}
		}
		d.apply(r, data)
		reply := binary.BigEndian.AppendUint32(nil, nbdReplyMagic)
		reply = binary.BigEndian.AppendUint32(reply, 0) // no error
		reply = binary.BigEndian.AppendUint64(reply, r.Cookie)
		if r.Command == nbdRead {
			reply = append(reply, data...)
		}
		if _, err := conn.Write(reply); err != nil {
			return err
		}
	}
}

// apply writes data, reads into it, or flushes.
func (d *guestDisk) apply(r nbdRequest, data []byte) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if r.Command == nbdFlush && d.flushesLeft > 0 {
		d.flushesLeft--
		if d.flushesLeft == 0 {
			d.cutLocked()
		}
	}
	for d.unanswered {
		d.released.Wait()
	}
	switch r.Command {
	case nbdRead:
		for done := int64(0); done < int64(len(data)); {
			at := r.Offset + done
			if block := d.visible[at/guestBlockSize]; block != nil {
				copy(data[done:], block[at%guestBlockSize:])
			}
			done += guestBlockSize - at%guestBlockSize
		}
	case nbdWrite:
		n := r.Offset / guestBlockSize
		for block := range slices.Chunk(data, guestBlockSize) {
			d.visible[n] = block
			if !d.isOff {
				d.unflushed = append(d.unflushed, blockWrite{n, block})
			}
			n++
		}
	case nbdFlush:
		if !d.isOff {
			for _, w := range d.unflushed {
				d.durable[w.block] = w.data
			}
			d.unflushed = nil
		}
	}
}
