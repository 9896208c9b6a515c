//go:build guest && linux

package torture

// The service runs in a virtual machine, on a real kernel's ext4, and this process is both its disk
// and its ledger. After each cut the guest unmounts, which empties its caches, and the kernel then
// recovers the file system from what the disk kept. scripts/cut-power builds the guest and runs this.

import (
	"bytes"
	"encoding/gob"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

var (
	guestParts   = flag.String("guest.parts", "", "the folder that has the guest's kernel, initrd and disk")
	guestCuts    = flag.Int("guest.cuts", 100, "how often to cut the power")
	guestOptions = flag.String("guest.mount", "", "ext4's mount options")
	guestAccel   = flag.String("guest.accel", "tcg", "QEMU's accelerator")
)

// cutsPerStore is how many cuts one store goes through before the next begins on an empty disk.
const cutsPerStore = 10

func TestRealPowerCutsRepeatNoEffectAndLoseNoOutcome(t *testing.T) {
	image, err := os.ReadFile(filepath.Join(*guestParts, "disk"))
	require.NoError(t, err, "run scripts/cut-power")
	empty := blockMapOf(image)
	g := bootGuest(t, newGuestDisk(int64(len(image)), empty))
	acknowledged := 0
	for store := 0; store*cutsPerStore < *guestCuts; store++ {
		g.ledger = newLedger(modes[store%len(modes)])
		g.disk.replace(empty)
		g.do(guestCommand{Step: guestMounted, Options: *guestOptions})
		for life := range min(cutsPerStore, *guestCuts-store*cutsPerStore) {
			g.ledger.encryptAt(store, life, cutsPerStore/2)
			if g.rng.IntN(8) == 0 {
				g.killService()
			}
			g.cutPower()
		}
		g.do(guestCommand{Step: guestUnmounted})
		acknowledged += g.ledger.acknowledged
	}
	require.NotZero(t, acknowledged)
}

// A guest is the virtual machine, as the host drives it.
type guest struct {
	t        *testing.T
	rng      *rand.Rand
	disk     *guestDisk
	ledger   *ledger
	commands *gob.Encoder
	reports  chan guestReport

	// These belong to the service's latest life.
	plan    plan
	events  int
	running bool
}

// bootGuest starts a machine with one processor, the disk, a serial port and no network.
func bootGuest(t *testing.T, disk *guestDisk) *guest {
	dir, err := os.MkdirTemp("", "guest") // the path of t.TempDir is too long for a socket
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	listen := func(name string) *net.UnixListener {
		l, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(dir, name)})
		require.NoError(t, err)
		require.NoError(t, l.SetDeadline(time.Now().Add(patience)))
		t.Cleanup(func() { _ = l.Close() })
		return l
	}
	port, nbd := listen("port"), listen("disk")

	qemu := exec.Command("qemu-system-x86_64", "-accel", *guestAccel, "-smp", "1", "-m", "512",
		"-nodefaults", "-nic", "none", "-display", "none", "-no-reboot", "-serial", "stdio",
		"-kernel", filepath.Join(*guestParts, "kernel"), "-initrd", filepath.Join(*guestParts, "initrd"),
		"-append", "console=ttyS0 quiet panic=-1 mitigations=off norandmaps cryptomgr.notests -- -test.run=TestAsGuestInit",
		"-chardev", "socket,id=port,path="+port.Addr().String(), "-device", "virtio-serial-pci", "-device", "virtserialport,chardev=port",
		"-blockdev", "driver=nbd,node-name=disk,server.type=unix,server.path="+nbd.Addr().String(),
		"-device", fmt.Sprintf("virtio-blk-pci,drive=disk,write-cache=on,discard=off,write-zeroes=off,logical_block_size=%[1]d,physical_block_size=%[1]d", guestBlockSize))
	var console bytes.Buffer
	qemu.Stdout, qemu.Stderr = &console, &console
	qemu.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	require.NoError(t, qemu.Start())
	t.Cleanup(func() {
		_ = qemu.Process.Kill()
		_ = qemu.Wait() // it was killed
		if t.Failed() {
			t.Logf("the guest's console:\n%s", &console)
		}
	})

	portConn, err := port.Accept()
	require.NoError(t, err)
	diskConn, err := nbd.Accept()
	require.NoError(t, err)
	g := &guest{t: t, rng: random(t), disk: disk, commands: gob.NewEncoder(portConn), reports: make(chan guestReport, 2)}
	go func() {
		g.reports <- guestReport{Err: fmt.Sprint("the disk is disconnected: ", disk.serve(diskConn))}
	}()
	go func() {
		for reports := gob.NewDecoder(portConn); ; {
			var r guestReport
			if err := reports.Decode(&r); err != nil {
				g.reports <- guestReport{Err: fmt.Sprint("the guest has gone: ", err)}
				return
			}
			g.reports <- r
		}
	}()
	g.await(guestBooted)
	return g
}

// next takes one report, and enters its events in the ledger. It returns none if stop is closed first.
func (g *guest) next(stop <-chan struct{}) (r guestReport) {
	select {
	case r = <-g.reports:
	case <-stop:
	case <-time.After(patience):
		require.FailNow(g.t, "the guest hangs", "%+v", g.plan)
	}
	require.Empty(g.t, r.Err, "in the guest's %s", r.Step)
	for line := range bytes.Lines(r.Lines) {
		g.events++
		require.NoError(g.t, g.ledger.enter(line), "%+v", g.plan)
	}
	if r.Step == guestExited {
		g.running = false
	}
	return r
}

func (g *guest) await(step guestStep) guestReport {
	for {
		if r := g.next(nil); r.Step == step {
			return r
		}
	}
}

func (g *guest) do(c guestCommand) guestReport {
	require.NoError(g.t, g.commands.Encode(c))
	return g.await(c.Step)
}

// runService starts a life, and returns once it has logged so many events, or has ended, or stop is closed.
func (g *guest) runService(events int, stop <-chan struct{}) {
	g.plan = plan{
		Dir: guestFolder, Mode: g.ledger.mode, Seed: g.rng.Uint64(), Keys: len(g.ledger.keys), Keyring: g.ledger.keyring,
		Workers: pick(g.rng, 1, 4, 8), ChoreEvery: 8, Watch: g.rng.IntN(8) == 0, LoggedExpiry: g.rng.IntN(3) == 0,
		Steps: pick(g.rng, 0, 0, 0, 1+g.rng.IntN(8)),
	}
	g.events, g.running = 0, true
	clear(g.ledger.phases)
	g.do(guestCommand{Step: guestStarted, Plan: g.plan})
	for g.running && g.events < events {
		if g.next(stop).Step == "" {
			return
		}
	}
}

func (g *guest) awaitExit() {
	if g.running {
		g.await(guestExited)
	}
}

// killService leaves writes in the page cache, where the next life sees them although they are not durable.
func (g *guest) killService() {
	g.runService(1+g.rng.IntN(40), nil)
	g.do(guestCommand{Step: guestKilled})
	g.awaitExit()
}

// cutPower runs the service until the power goes, and audits what the kernel recovers.
func (g *guest) cutPower() {
	// Most cuts come as a flush arrives, when the most is at stake, and the others at any moment.
	flush, events := int(math.Pow(120, math.Sqrt(g.rng.Float64()))), 20+g.rng.IntN(300)
	g.runService(events, g.disk.cutAtFlush(flush))
	g.disk.cut()
	g.do(guestCommand{Step: guestKilled})
	g.disk.release()
	g.awaitExit()
	g.do(guestCommand{Step: guestUnmounted})
	chance := pick(g.rng, 0, 0, 0.1, 0.5, 0.5, 0.9, 1)
	lost := g.disk.powerOn(g.rng, chance)
	g.do(guestCommand{Step: guestMounted, Options: *guestOptions})

	// The guest goes on with the files as they are, so the audit has a copy.
	dir := scratch(g.t)
	require.NoError(g.t, os.Mkdir(filepath.Join(dir, backupFolder), 0o700))
	for name, data := range g.do(guestCommand{Step: guestCopied}).Files {
		require.NoError(g.t, os.WriteFile(filepath.Join(dir, name), data, 0o600))
	}
	phases := g.ledger.phasesOf(dir)
	require.NoError(g.t, g.ledger.audit(dir, pick(g.rng, modes...)), "after a cut in %v that lost %d blocks from the disk's cache: %+v", phases, lost, g.plan)
	require.NoError(g.t, os.RemoveAll(dir))

	g.ledger.countCrash("real power cuts", phases)
	if lost > 0 {
		g.ledger.mode.count("real power cuts that lost writes from the disk's cache", 1)
	}
}
