package torture

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// A machine runs the service life after life on one modelled disk. Each life really
// runs, under strace, and is then replayed up to any step, so that it can end
// there by a kill or a power cut, and the next life starts on what that leaves.
type machine struct {
	t      *testing.T
	rng    *rand.Rand
	mode   mode
	dir    string
	image  string
	disk   *disk
	ledger *ledger
	// story says how the machine got here, for a failure's message.
	story []string
	// cuts counts the power cuts that were audited, and cutIn those in each phase.
	cuts  int
	cutIn map[string]int

	// These belong to the life being replayed.
	open    map[int64]*descriptor
	flushes map[*call]int
}

// A descriptor stands for a file, or else a folder.
type descriptor struct {
	file            *inode
	name            string
	offset          int64
	appends, synced bool
}

func newMachine(t *testing.T, rng *rand.Rand, m mode) *machine {
	// The store may resolve links, and its paths are compared with this one.
	root, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	return &machine{t: t, rng: rng, mode: m, dir: filepath.Join(root, "live"), image: filepath.Join(memoryFolder(t), "image"), disk: newDisk(), ledger: newLedger(m), cutIn: map[string]int{}}
}

// retire frees the machine's files before the test ends.
func (m *machine) retire() {
	require.NoError(m.t, errors.Join(os.RemoveAll(filepath.Dir(m.dir)), os.RemoveAll(m.image)))
}

// live runs a life on what the disk now shows, and returns its steps for replay.
func (m *machine) live(p plan, faults ...string) []step {
	p.Dir, p.Mode, p.Keys, p.Keyring = m.dir, m.mode, len(m.ledger.keys), m.ledger.keyring
	if p.Seed == 0 {
		p.Seed = m.rng.Uint64()
	}
	require.NoError(m.t, m.disk.save(m.dir))
	m.open, m.flushes = map[int64]*descriptor{}, map[*call]int{}
	clear(m.ledger.phases)
	m.story = append(m.story, fmt.Sprintf("life %+v %v", p, faults))
	return record(m.t, p, faults...)
}

// cutPower leaves the disk as a fate has it.
func (m *machine) cutPower(f fate) {
	m.disk = m.disk.afterPowerCut(f)
	m.story = append(m.story, "power cut: "+f.name)
}

// auditPowerCut checks what a power cut at this step could leave, and goes on without it.
func (m *machine) auditPowerCut(f fate) {
	require.NoError(m.t, m.disk.afterPowerCut(f).save(m.image))
	phases := m.ledger.phasesOf(m.image)
	require.NoError(m.t, m.ledger.audit(m.image, pick(m.rng, modes...)),
		"%s of %d changes, in %v, after:\n%s", f.name, len(m.disk.pending), phases, strings.Join(m.story, "\n"))
	m.ledger.countCrash("power-loss images", phases)
	m.cuts++
	for _, phase := range phases {
		m.cutIn[phase]++
	}
}

// auditRestart checks what the next process would find, with the power still on.
func (m *machine) auditRestart() {
	require.NoError(m.t, m.disk.save(m.image))
	require.NoError(m.t, m.ledger.audit(m.image, pick(m.rng, modes...)), "after:\n%s", strings.Join(m.story, "\n"))
}

// verifyReplay compares a life that was replayed to its end with the real files.
func (m *machine) verifyReplay() {
	files := 0
	require.NoError(m.t, fs.WalkDir(os.DirFS(m.dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		files++
		want, err := os.ReadFile(filepath.Join(m.dir, name))
		if file := m.disk.names[name]; file == nil || !bytes.Equal(want, file.cached.bytes()) {
			return fmt.Errorf("%s was changed by a call that the disk does not model", name)
		}
		return err
	}))
	require.Len(m.t, m.disk.names, files)
}

// replay takes one step. What a call proves counts from its end, and an event from
// its start, which is the order least kind to the store.
func (m *machine) replay(s step) {
	switch {
	case s.logs():
		if !s.ends {
			require.NoError(m.t, m.ledger.enter(s.bytes(1)), "after:\n%s", strings.Join(m.story, "\n"))
		}
	case s.name == "close":
		if !s.ends {
			delete(m.open, s.number(0))
		}
	case s.flushes():
		if !s.ends {
			m.flushes[s.call] = m.disk.calls
		} else if d := m.open[s.number(0)]; d != nil && d.file != nil {
			m.disk.flush(d.file, "", m.flushes[s.call], s.result < 0)
		} else if d != nil {
			m.disk.flush(nil, d.name, m.flushes[s.call], s.result < 0)
		}
	case !s.ends || s.result < 0:
	case strings.HasSuffix(s.name, "at") || s.name == "renameat2":
		m.replayNaming(s.call)
	default:
		if d := m.open[s.number(0)]; d != nil {
			m.replayWriting(s.call, d)
		}
	}
}

// nameIn returns the name within the folder of a call's path, which follows a descriptor.
func (m *machine) nameIn(c *call, i int) (string, bool) {
	name, err := filepath.Rel(m.dir, string(c.bytes(i+1)))
	return name, err == nil && filepath.IsLocal(name)
}

func (m *machine) replayNaming(c *call) {
	name, ours := m.nameIn(c, 0)
	if !ours {
		return
	}
	file := m.disk.names[name]
	switch c.name {
	case "openat":
		flags := c.args[2]
		if file == nil && strings.Contains(flags, "O_CREAT") {
			file = newInode()
			m.disk.name(name, file)
		}
		if file != nil && strings.Contains(flags, "O_TRUNC") {
			m.disk.resize(file, 0)
		}
		m.open[c.result] = &descriptor{file: file, name: name, appends: strings.Contains(flags, "O_APPEND"), synced: strings.Contains(flags, "SYNC")}
	case "unlinkat":
		m.disk.name(name, nil)
	case "linkat":
		to, _ := m.nameIn(c, 2)
		m.disk.name(to, file)
	default:
		to, _ := m.nameIn(c, 2)
		m.disk.name(to, file, name)
	}
}

func (m *machine) replayWriting(c *call, d *descriptor) {
	switch c.name {
	case "lseek":
		d.offset = c.result
	case "write":
		if d.appends {
			d.offset = d.file.cached.size
		}
		m.disk.write(d.file, d.offset, c.bytes(1)[:c.result])
		d.offset += c.result
	case "pwrite64":
		m.disk.write(d.file, c.number(3), c.bytes(1)[:c.result])
	case "ftruncate":
		m.disk.resize(d.file, c.number(1))
	case "fallocate":
		if size := c.number(2) + c.number(3); c.args[1] == "0" && size > d.file.cached.size {
			m.disk.resize(d.file, size)
		}
	}
	if d.synced && strings.Contains(c.name, "write") {
		m.disk.flush(d.file, "", m.disk.calls, false)
	}
}
