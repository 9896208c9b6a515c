package main

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unsafe"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

func checkPlatform() error { return nil }

// childAttributes give a child its own process group, so that Ctrl-C reaches only the program that cleans up.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}

// family returns pid and its descendants, parents first. A process group would not do:
// each PostgreSQL backend leads one of its own.
func family(pid int) []int {
	all, _ := procfs.AllProcs() // without /proc there is still pid itself
	children := map[int][]int{}
	for _, p := range all {
		if stat, err := p.Stat(); err == nil {
			children[stat.PPID] = append(children[stat.PPID], p.PID)
		}
	}
	pids := []int{pid}
	for i := 0; i < len(pids); i++ {
		pids = append(pids, children[pids[i]]...)
	}
	return pids
}

func killTree(pid int) {
	for _, p := range family(pid) {
		_ = syscall.Kill(p, syscall.SIGKILL) // it fails only if the process has just gone
	}
}

// processCosts is the processor time that pid and its descendants have used, and the bytes that they have
// given the kernel to write. A child that has ended is in its parent's figures.
func processCosts(pid int) (cpu time.Duration, written int64) {
	const tick = 10 * time.Millisecond // the unit of /proc's times
	for _, pid := range family(pid) {
		if p, err := procfs.NewProc(pid); err == nil {
			stat, _ := p.Stat() // zero if the process has just gone
			counts, _ := p.IO()
			cpu += time.Duration(int(stat.UTime+stat.STime)+stat.CUTime+stat.CSTime) * tick
			written += int64(counts.WriteBytes)
		}
	}
	return cpu, written
}

// deviceWritten is the bytes that anybody has written to the block device that holds dir.
// It is zero for a file system that does not name its device, such as overlayfs or Btrfs.
func deviceWritten(dir string) int64 {
	const sectorsField, sectorBytes = 6, 512
	var stat unix.Stat_t
	if err := unix.Stat(dir, &stat); err != nil {
		return 0
	}
	text, _ := os.ReadFile(fmt.Sprintf("/sys/dev/block/%d:%d/stat", unix.Major(stat.Dev), unix.Minor(stat.Dev)))
	fields := strings.Fields(string(text))
	if len(fields) <= sectorsField {
		return 0
	}
	sectors, _ := strconv.ParseInt(fields[sectorsField], 10, 64)
	return sectors * sectorBytes
}

// residentBytes is the resident memory of pid, or of the servers below it. Pages that processes share count once.
func residentBytes(pid int, server bool) (total int64) {
	pids := []int{pid}
	if server {
		pids = family(pid)[1:]
	}
	for _, pid := range pids {
		if p, err := procfs.NewProc(pid); err == nil {
			memory, _ := p.ProcSMapsRollup() // zero if the process has just gone
			total += int64(memory.Pss)
		}
	}
	return total
}

// diskBytes counts allocated blocks, so that a hole in a file is free and a preallocated log is not.
func diskBytes(dir string) (total int64, err error) {
	err = filepath.Walk(dir, func(_ string, info fs.FileInfo, err error) error {
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		if err == nil && info.Mode().IsRegular() {
			total += info.Sys().(*syscall.Stat_t).Blocks * 512
		}
		return err
	})
	return total, err
}

func flushData(f *os.File) error { return unix.Fdatasync(int(f.Fd())) }

// flushFilesystem writes out every dirty page of the file system that holds dir.
func flushFilesystem(dir string) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer f.Close()
	return unix.Syncfs(int(f.Fd()))
}

// recache reads back whatever part of a store's files has left the page cache. Some machines evict pages
// that have been idle for a minute, which would make a store's speed depend on how long its load took.
func recache(dir string) error {
	return filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		switch {
		case err != nil:
		case info.Name() == "appendonlydir" || info.Name() == "pg_wal": // logs that their servers never read
			return filepath.SkipDir
		case info.Mode().IsRegular() && info.Size() > 0:
			err = recacheFile(path, int(info.Size()))
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return err
	})
}

func recacheFile(path string, size int) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	mapping, err := unix.Mmap(int(f.Fd()), 0, size, unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return err
	}
	defer unix.Munmap(mapping) //nolint:errcheck // it fails only for a slice that Mmap did not return
	page := os.Getpagesize()
	cached := make([]byte, (size+page-1)/page)
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&mapping[0])), uintptr(size), uintptr(unsafe.Pointer(&cached[0])))
	if errno != 0 {
		return errno
	}
	// Read-ahead would bring pages back in large folios, which make small writes dearer than they were.
	if err := unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_RANDOM); err != nil {
		return err
	}
	chunk := make([]byte, min(len(cached), 1024)*page)
	for i := 0; i < len(cached); i++ {
		if cached[i]&1 == 0 {
			if _, err := f.ReadAt(chunk, int64(i)*int64(page)); err != nil && !errors.Is(err, io.EOF) {
				return err
			}
			i += len(chunk)/page - 1
		}
	}
	return nil
}

// inMemory reports whether dir is on a file system whose flushes cost nothing.
func inMemory(dir string) (bool, error) {
	var stat unix.Statfs_t
	err := unix.Statfs(dir, &stat)
	return stat.Type == unix.TMPFS_MAGIC, err
}

func processorName() string {
	if proc, err := procfs.NewDefaultFS(); err == nil {
		if cpus, err := proc.CPUInfo(); err == nil && len(cpus) > 0 {
			return cpus[0].ModelName
		}
	}
	return "unknown processor"
}
