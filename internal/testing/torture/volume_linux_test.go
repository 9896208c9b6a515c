package torture

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/internal/filestore/wal"
)

// A volume is a folder with little room.
type volume struct {
	dir string
	// fill takes what room is left, as another program would, and empty gives it back.
	fill, empty func()
}

func (v *volume) path() string { return filepath.Join(v.dir, storeName) }

// mountable has the names of the file systems that have been mounted once.
var mountable sync.Map

// onSmallVolumes runs a check in both modes on real file systems, where the machine lets it
// mount them, and always under a limit on the size of files. -short leaves out the file systems.
func onSmallVolumes(t *testing.T, size int64, check func(*testing.T, mode, *volume)) {
	inBothModes(t, func(t *testing.T, m mode) {
		for name, prepare := range map[string]func(*testing.T, int64) *volume{"ext4": ext4, "tmpfs": tmpfs, "ulimit": limited} {
			t.Run(name, func(t *testing.T) {
				if _, known := mountable.Load(name); !known && name != "ulimit" && os.Getenv(apartVariable) == "" {
					if testing.Short() {
						t.Skip("-short mounts nothing")
					}
					prepare(t, 2<<20) // a child cannot skip
					mountable.Store(name, true)
				}
				if apart(t) != "" {
					useLimits(t, wal.DefaultLimits())
					check(t, m, prepare(t, size))
				}
			})
		}
	})
}

func tmpfs(t *testing.T, size int64) *volume {
	return mount(t, "-t", "tmpfs", "-o", fmt.Sprint("size=", size), "tmpfs")
}

func ext4(t *testing.T, size int64) *volume {
	image := filepath.Join(scratch(t), "image")
	require.NoError(t, errors.Join(os.WriteFile(image, nil, 0o600), os.Truncate(image, size)))
	if out, err := exec.CommandContext(t.Context(), "mkfs.ext4", "-q", "-m0", image).CombinedOutput(); err != nil {
		t.Skipf("no ext4 volume can be made here: %v: %s", err, out)
	}
	return mount(t, "-o", "loop,nobarrier", image)
}

func mount(t *testing.T, args ...string) *volume {
	dir := t.TempDir()
	if out, err := exec.CommandContext(t.Context(), "mount", append(args, dir)...).CombinedOutput(); err != nil {
		t.Skipf("no volume can be mounted here: %v: %s", err, out)
	}
	t.Cleanup(func() { require.NoError(t, syscall.Unmount(dir, syscall.MNT_DETACH)) })
	other := filepath.Join(dir, "other")
	fill := func() {
		file, err := os.OpenFile(other, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
		require.NoError(t, err)
		defer file.Close()
		for _, size := range []int{64 << 10, 1 << 10} {
			for err = nil; err == nil; {
				_, err = file.Write(make([]byte, size))
			}
			require.ErrorIs(t, err, syscall.ENOSPC)
			require.NoError(t, file.Sync()) // ext4 then frees what it had set aside for the worst case
		}
	}
	return &volume{dir: dir, fill: fill, empty: func() { require.NoError(t, os.Remove(other)) }}
}

// limited is full when the store's file may not become any longer.
func limited(t *testing.T, size int64) *volume {
	v := &volume{dir: scratch(t)}
	t.Cleanup(limitFiles(t, uint64(size)))
	v.fill = func() {
		info, err := os.Stat(v.path())
		require.NoError(t, err)
		v.empty = limitFiles(t, uint64(info.Size()))
	}
	return v
}
