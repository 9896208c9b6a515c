package main

import (
	"errors"
	"os"
	"path/filepath"
)

const (
	diskBlock     = 4096
	diskFileBytes = 16 << 20
)

// disk is the least that a lone caller can pay for a pair: two small writes, each flushed.
type disk struct {
	file   *os.File
	offset int64
}

func openDisk(dir string) (baseline, error) {
	file, err := os.Create(filepath.Join(dir, "flushes"))
	if err != nil {
		return nil, err
	}
	// The blocks are written, not just reserved, so that a later flush has no metadata to commit. They are
	// written one by one because a large write can make large page-cache folios, which are flushed whole.
	for n := 0; n < diskFileBytes && err == nil; n += diskBlock {
		_, err = file.Write(noise[:diskBlock])
	}
	return &disk{file: file}, errors.Join(err, file.Sync())
}

func (d *disk) write(req request) error {
	for _, data := range [][]byte{req.payload, req.body} {
		if _, err := d.file.WriteAt(data, d.offset); err != nil {
			return err
		}
		if err := flushData(d.file); err != nil {
			return err
		}
		d.offset = (d.offset + bodyBytes) % diskFileBytes
	}
	return nil
}

func (d *disk) close() error { return d.file.Close() }
