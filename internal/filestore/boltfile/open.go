package boltfile

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/onceward/onceward/driver"
)

// PageSize is that of a new file. It is the same on every machine, so that files and figures carry over.
// A file that bbolt's own tools have rewritten has the kernel's, which is 16 or 64 KiB on some Arm machines.
const PageSize = 4096

// Options says how to open a file and what it should hold.
type Options struct {
	ReadOnly  bool
	MustExist bool
	LockWait  time.Duration
	// ReaderWait is added to LockWait while only readers hold the lock.
	ReaderWait time.Duration
	// Salvage opens a file whose pages are unsafe, for Wreck and Replace alone.
	Salvage bool
	// Init fills a new file, before the file gets its name.
	Init func(*bbolt.Tx) error
	// Created, if set, is called if it was this Open that made the file.
	Created func(path string)
	// Verify refuses a file, before anything is written to it.
	Verify func(*bbolt.Tx) error
}

// errReplaced means that the path names another file than the one locked.
var errReplaced = errors.New("the file was removed, renamed or replaced while it was open; put it back, or start again")

// heldByReader is the error of a lock that could be shared, and not had alone.
type heldByReader struct{ error }

func (e heldByReader) Unwrap() error { return e.error }

// Open opens and locks the file at path. A file that it refuses is left as it was.
func Open(path string, opts Options) (*File, error) {
	// The program may change its working folder, and the file is found again by name.
	if !filepath.IsAbs(path) {
		folder, err := os.Getwd()
		if err != nil {
			return nil, err
		}
		path = folder + string(filepath.Separator) + path // Join would undo "link/.."
	}
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) && !opts.ReadOnly && !opts.MustExist {
		if err := createAndReport(path, opts); err != nil {
			return nil, fmt.Errorf("creating the file: %w", err)
		}
	}
	deadline := time.Now().Add(opts.LockWait)
	for forReaders := deadline.Add(opts.ReaderWait); ; {
		f, err := open(path, opts, time.Until(deadline))
		switch {
		case errors.As(err, new(heldByReader)) && opts.ReaderWait > 0 && time.Now().Before(forReaders):
			deadline = time.Now().Add(opts.LockWait)
		case !errors.Is(err, errReplaced):
			return f, err
		}
	}
}

// createAndReport tells the winner among several creators by its draft, which became the file.
func createAndReport(path string, opts Options) error {
	var draft fs.FileInfo
	err := create(path, func(tx *bbolt.Tx) (err error) {
		if draft, err = os.Stat(tx.DB().Path()); err != nil {
			return err
		}
		os.SameFile(draft, draft) // Windows reads a file's identity on first use, by its name
		return opts.Init(tx)
	})
	if err != nil || opts.Created == nil {
		return err
	}
	if file, err := os.Stat(path); err == nil && os.SameFile(draft, file) {
		opts.Created(path)
	}
	return nil
}

func open(path string, opts Options, wait time.Duration) (*File, error) {
	start := time.Now()
	f := &File{path: path, readOnly: opts.ReadOnly, writer: make(chan struct{}, 1)}
	f.flushed.L = &f.mu
	// A writable open believes the free list, so the file is looked at read-only first.
	v, err := lock(path, true, wait)
	if err != nil {
		return nil, err
	}
	f.wreck, err = v.vet(opts.Verify, opts.Salvage && !opts.ReadOnly)
	switch {
	case err != nil:
	case f.wreck != nil && !opts.Salvage:
		err = f.wreck
	case opts.ReadOnly:
	case f.wreck != nil:
		if err = lockExclusively(v.handle); err == nil {
			err = v.named(path)
		}
	default:
		if err := v.close(); err != nil {
			return nil, err
		}
		doubt := v.doubt
		v, err = lock(path, false, wait-time.Since(start))
		if errors.Is(err, driver.ErrLocked) {
			return nil, heldByReader{err}
		}
		if err != nil {
			return nil, err
		}
		// Another writer may have come and gone in between.
		v.doubt = doubt
		_, err = v.transact(false, opts.Verify)
	}
	if err == nil {
		f.target, err = filepath.EvalSymlinks(path)
	}
	if err == nil && !opts.ReadOnly {
		// Whoever created or replaced the file may have died before its name was durable.
		removeDrafts(f.target)
		err = SyncFolder(f.target)
	}
	if err != nil {
		return nil, errors.Join(err, v.close())
	}
	f.current.Store(v)
	return f, nil
}

// lock opens the file that path names once the lock is held.
func lock(path string, readOnly bool, wait time.Duration) (*volume, error) {
	mapping := firstMapping(readOnly)
	v := &volume{smallMapping: mapping < mappingStep}
	opened := false
	err := guard(func() (err error) {
		v.db, err = bbolt.Open(path, 0o600, &bbolt.Options{
			ReadOnly:        readOnly,
			Timeout:         max(wait, 1), // zero would wait for ever
			InitialMmapSize: int(mapping),
			OpenFile:        v.openExisting,
		})
		opened = true
		return err
	})
	if err != nil {
		if !opened && v.handle != nil {
			_ = v.abandon()
		}
		// A file that was replaced while its lock was awaited may be cut short by now.
		if named, statErr := os.Stat(path); statErr == nil && v.identity != nil && !os.SameFile(v.identity, named) {
			return nil, errReplaced
		}
		return nil, explain(err)
	}
	if err = v.named(path); err == nil {
		_, err = v.transact(false, func(tx *bbolt.Tx) error {
			v.durable.Store(int64(tx.ID()))
			v.extent.Store(tx.Size())
			v.held.Store(tx.Size())
			v.mapping = mappingFor(max(mapping, tx.Size()))
			v.opened = metaOf(tx)
			newest, err := v.readHeader(int64(tx.ID()))
			v.header.Store(&newest)
			return err
		})
	}
	if err == nil && !readOnly {
		err = v.loadParked()
	}
	if err != nil {
		return nil, errors.Join(err, v.close())
	}
	v.countUsed()
	return v, nil
}

// openExisting keeps bbolt from creating the file, or making a database of an empty one.
func (v *volume) openExisting(path string, flag int, mode os.FileMode) (*os.File, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%w: it is a folder or a device; give the path of a file", driver.ErrForeignFile)
	}
	handle, err := os.OpenFile(path, flag&^os.O_CREATE, mode)
	if err != nil {
		return nil, err
	}
	// The path may have been given to another file in between.
	if info, err = handle.Stat(); err == nil {
		err = checkStart(handle, info.Size())
	}
	if err != nil {
		return nil, errors.Join(err, handle.Close())
	}
	v.handle, v.identity = handle, info
	return handle, nil
}

// checkStart tells a file that is cut short from one that never was a database.
func checkStart(handle *os.File, size int64) error {
	const magic, magicAt = 0xED0CDAED, 16
	if size == 0 {
		return fmt.Errorf("%w: the file is empty; restore a backup, or remove it to start with no records", driver.ErrDamaged)
	}
	for _, at := range []int64{magicAt, PageSize + magicAt} {
		var b [4]byte
		if at+int64(len(b)) > size {
			break
		}
		if _, err := handle.ReadAt(b[:], at); err != nil {
			return err
		}
		if binary.NativeEndian.Uint32(b[:]) == magic {
			return checkSize(size, 2*PageSize)
		}
	}
	return fmt.Errorf("%w: it is not a bbolt database; check the path", driver.ErrForeignFile)
}

func checkSize(size, need int64) error {
	if size < need {
		return fmt.Errorf("%w: the file is truncated, with %d bytes of at least %d; restore a backup", driver.ErrDamaged, size, need)
	}
	return nil
}

func explain(err error) error {
	switch {
	case errors.Is(err, bolterrors.ErrTimeout):
		return fmt.Errorf("%w: another process or store holds its lock; stop that one, or wait longer for the lock", driver.ErrLocked)
	case errors.Is(err, bolterrors.ErrInvalid), errors.Is(err, bolterrors.ErrChecksum), errors.Is(err, bolterrors.ErrVersionMismatch):
		return fmt.Errorf("%w: neither of the file's two headers is sound (%w); restore a backup", driver.ErrDamaged, err)
	}
	return err
}
