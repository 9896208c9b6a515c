//go:build guest && linux

package torture

import (
	"bufio"
	"bytes"
	"encoding/gob"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const (
	guestDevice = "/dev/vda"
	guestMount  = "/mnt"
	guestFolder = guestMount + "/store"
)

// A guestCommand is what the host asks of the guest, which answers with a report of the same Step.
type guestCommand struct {
	Step guestStep
	// Options is for guestMounted, and Plan for guestStarted.
	Options string
	Plan    plan
}

type guestStep string

const (
	guestMounted   guestStep = "mount"
	guestCopied    guestStep = "copy"
	guestStarted   guestStep = "start"
	guestKilled    guestStep = "kill"
	guestUnmounted guestStep = "unmount"

	// These are reported without a command.
	guestBooted guestStep = "boot"
	guestLogged guestStep = "log"
	guestExited guestStep = "exit"
)

type guestReport struct {
	Step guestStep
	Err  string
	// Lines are events for the ledger.
	Lines []byte
	// Files is the service's folder, by path.
	Files map[string][]byte
}

// guestInit is the guest's first process. It decides nothing, and keeps nothing that a check relies on.
type guestInit struct {
	sending sync.Mutex
	reports *gob.Encoder
	service *os.Process
}

// TestAsGuestInit is the main function of the guest, whose init is this test binary.
func TestAsGuestInit(t *testing.T) {
	if os.Getpid() != 1 {
		t.Skip("this is not the guest")
	}
	require.NoError(t, unix.Mount("dev", "/dev", "devtmpfs", 0, ""))
	require.NoError(t, unix.Mount("proc", "/proc", "proc", 0, ""))
	modules, err := filepath.Glob("/modules/*") // named in the order in which they load
	require.NoError(t, err)
	for _, name := range modules {
		module, err := os.ReadFile(name)
		require.NoError(t, err)
		require.NoError(t, unix.InitModule(module, ""), name)
	}
	var ports []string
	for len(ports) == 0 {
		time.Sleep(10 * time.Millisecond)
		ports, _ = filepath.Glob("/dev/vport*")
	}
	port, err := os.OpenFile(ports[0], os.O_RDWR, 0)
	require.NoError(t, err)

	g := &guestInit{reports: gob.NewEncoder(port)}
	g.report(guestReport{Step: guestBooted}, nil)
	for commands := gob.NewDecoder(port); ; {
		var c guestCommand
		require.NoError(t, commands.Decode(&c))
		r := guestReport{Step: c.Step}
		switch c.Step {
		case guestMounted:
			err = mountGuestDisk(c.Options)
		case guestCopied:
			r.Files, err = readGuestFolder()
		case guestStarted:
			err = g.start(c.Plan)
		case guestKilled:
			// With one processor, none of its threads runs another instruction of its own after this.
			if err = g.service.Kill(); errors.Is(err, os.ErrProcessDone) {
				err = nil
			}
		case guestUnmounted:
			err = unmountGuestDisk()
		}
		g.report(r, err)
	}
}

func (g *guestInit) report(r guestReport, err error) {
	if err != nil {
		r.Err = err.Error()
	}
	g.sending.Lock()
	defer g.sending.Unlock()
	if err := g.reports.Encode(r); err != nil {
		panic(err) // the host has gone
	}
}

// mountGuestDisk has the kernel recover the file system, if it must.
func mountGuestDisk(options string) error {
	return os.NewSyscallError("mount", unix.Mount(guestDevice, guestMount, "ext4", 0, options))
}

// unmountGuestDisk leaves nothing of the disk in the kernel's memory.
func unmountGuestDisk() error {
	if err := unix.Unmount(guestMount, 0); err != nil {
		return os.NewSyscallError("umount", err)
	}
	device, err := os.Open(guestDevice)
	if err != nil {
		return err
	}
	return errors.Join(unix.IoctlSetInt(int(device.Fd()), unix.BLKFLSBUF, 0), device.Close())
}

func readGuestFolder() (map[string][]byte, error) {
	files, folder := map[string][]byte{}, os.DirFS(guestFolder)
	return files, fs.WalkDir(folder, ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files[name], err = fs.ReadFile(folder, name)
		}
		return err
	})
}

// start runs the service, and passes on every event that it logs before it reports the exit.
func (g *guestInit) start(p plan) error {
	cmd := exec.Command("/init")
	var stderr bytes.Buffer
	cmd.Env, cmd.Stderr = p.environment(), &stderr
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	g.service = cmd.Process
	go func() {
		var lines []byte
		for in := bufio.NewReaderSize(stdout, 64<<10); ; {
			line, err := in.ReadBytes('\n')
			if err != nil {
				break
			}
			lines = append(lines, line...)
			if in.Buffered() == 0 {
				g.report(guestReport{Step: guestLogged, Lines: lines}, nil)
				lines = nil
			}
		}
		_ = cmd.Wait() // it is usually killed
		var failure error
		if stderr.Len() > 0 {
			failure = fmt.Errorf("the service wrote: %s", &stderr)
		}
		g.report(guestReport{Step: guestExited, Lines: lines}, failure)
	}()
	return nil
}
