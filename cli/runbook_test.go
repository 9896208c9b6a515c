package cli_test

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/onceward/onceward"
)

// drill is one section of the runbook, played out on a real process.
type drill struct {
	*testing.T
	*service
	file   storeFile
	blocks []string // the section's shell blocks that have not been run
}

// systemctl hands its verb to the test, which manages the process, and waits.
const systemctl = `systemctl() { echo "systemctl $1"; read -r done; }` + "\n"

// next runs the section's next block, and returns its output.
func (d *drill) next() string {
	require.NotEmpty(d, d.blocks)
	block := d.blocks[0]
	d.blocks = d.blocks[1:]
	sh := d.command("sh", "-ec", systemctl+block)
	in, err := sh.StdinPipe()
	require.NoError(d, err)
	out, err := sh.StdoutPipe()
	require.NoError(d, err)
	require.NoError(d, sh.Start())
	defer in.Close()
	var printed strings.Builder
	for lines := bufio.NewScanner(out); lines.Scan(); {
		verb, ok := strings.CutPrefix(lines.Text(), "systemctl ")
		if !ok {
			fmt.Fprintln(&printed, lines.Text())
			continue
		}
		switch verb {
		case "kill":
			d.end(os.Kill)
		case "stop", "restart":
			d.end(syscall.SIGTERM)
		}
		if verb == "start" || verb == "restart" {
			d.start()
		}
		fmt.Fprintln(in)
	}
	require.NoError(d, sh.Wait(), "%s%s", block, &printed)
	return printed.String()
}

func (d *drill) charges(key string) int {
	charges, err := os.ReadFile(filepath.Join(d.dir, "charges.csv"))
	require.NoError(d, err)
	return len(regexp.MustCompile(",pay-"+key+"\r?\n").FindAll(charges, -1))
}

func resolveByHand(d *drill, restart bool) {
	d.pay("order-1", "never")
	d.pay("order-2", "after")
	d.pay("order-3", "before")
	d.pay("order-4", "before")
	d.end(os.Kill)
	if restart {
		d.start()
		assert.Contains(d, d.pay("order-2", "never"), "outcome is unknown")
	}
	survey := d.next()
	assert.Regexp(d, `(?m)^unknown +3, `, survey)
	id := regexp.MustCompile(`operation ID +(\S+)`).FindStringSubmatch(survey)
	require.NotNil(d, id)
	assert.Contains(d, d.file.sh("cat charges.csv"), id[1]+",pay-order-2")
	for range 3 {
		assert.Contains(d, d.next(), "Resolved 1 record")
	}
	if !restart {
		d.start()
	}
	assert.Equal(d, "replayed pay-order-2", d.pay("order-2", "never"))
	assert.Equal(d, "charged pay-order-3", d.pay("order-3", "never"))
	assert.Contains(d, d.pay("order-4", "never"), "the customer cancelled")
	assert.Equal(d, []int{1, 1, 0}, []int{d.charges("order-2"), d.charges("order-3"), d.charges("order-4")})
	assert.Empty(d, d.file.run(0, "list", "--state=unknown"))

	assert.Regexp(d, `(?s)^Amended 1 record.* verdict .* amend `, d.next())
	assert.Equal(d, "replayed pay-2", d.pay("order-2", "never"))
}

var drills = map[string]func(*drill){
	"Resolve unknown records/live":    func(d *drill) { resolveByHand(d, true) },
	"Resolve unknown records/offline": func(d *drill) { resolveByHand(d, false) },

	"Resolve an outage": func(d *drill) {
		d.pay("charged", "after")
		d.pay("missed", "before")
		d.end(os.Kill)
		store := d.file.open()
		claim, _, err := store.Reserve(d.Context(), keyed("acme", "refused"))
		require.NoError(d, err)
		require.NoError(d, claim.Abandon(d.Context(), onceward.Response{}, errors.New("dial: connection refused")))
		require.NoError(d, store.Close())
		d.start()

		d.next()
		// As a spreadsheet on Windows would save it.
		export := filepath.Join(d.dir, "charges.csv")
		charges, err := os.ReadFile(export)
		require.NoError(d, err)
		saved, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(
			strings.NewReplacer(",", "|", "\n", "\r\n").Replace(strings.ToUpper(string(charges))))
		require.NoError(d, err)
		require.NoError(d, os.WriteFile(export, []byte(saved), 0o600))
		assert.Equal(d, "Would resolve 1 record as retryable.\n", d.next())
		assert.Equal(d, "Resolved 1 record as retryable.\nResolved 1 record as completed.\n", d.next())
		require.NoError(d, os.WriteFile(export, charges, 0o600))
		assert.Equal(d, "Resolved 1 record as retryable.\n", d.next())
		assert.Contains(d, d.pay("charged", "never"), "the work ran")
		assert.Equal(d, "charged pay-missed", d.pay("missed", "never"))
		assert.Equal(d, 1, d.charges("charged"))
		assert.Empty(d, d.file.run(0, "list", "--state=unknown"))
	},

	"Finish unfinished work": func(d *drill) {
		d.end(syscall.SIGTERM)
		store := d.file.open()
		claim, _, err := store.Reserve(d.Context(), keyed("acme", "halfway"))
		require.NoError(d, err)
		require.NoError(d, errors.Join(claim.Note(d.Context(), "charge", "ch_1"), claim.Release(d.Context(), nil), store.Close()))
		assert.Regexp(d, `(?m)^retryable,unfinished .* halfway`, d.next())
	},

	"End overdue work": func(d *drill) {
		d.pay("stuck", "after")
		assert.Regexp(d, `(?m)^unknown .* stuck `, d.next())
	},

	"Bring the store back": func(d *drill) {
		d.pay("order-1", "never")
		assert.Contains(d, d.next(), "Compacted")
		assert.Equal(d, "charged pay-order-2", d.pay("order-2", "never"))
		d.end(os.Kill)
		d.start()
		assert.Equal(d, "replayed pay-order-1", d.pay("order-1", "never"))
		assert.Equal(d, "replayed pay-order-2", d.pay("order-2", "never"))
	},

	"Remove damage": func(d *drill) {
		d.pay("good", "never")
		d.pay("bad", "never")
		d.end(syscall.SIGTERM)
		require.NoError(d, spoil(d.db, "pay-bad"))
		d.start()
		assert.Contains(d, d.pay("bad", "never"), "damaged")
		assert.Contains(d, d.next(), `"bad"`)
		assert.Regexp(d, `(?m)^unknown .* bad `, d.next())
		assert.Equal(d, "replayed pay-good", d.pay("good", "never"))
		assert.Contains(d, d.pay("bad", "never"), "outcome is unknown")
		assert.Equal(d, 1, d.charges("bad"))
	},

	"Upgrade the service": func(d *drill) {
		d.pay("order-1", "never")
		before := d.process.Process.Pid
		assert.NotContains(d, d.next(), "unknown")
		assert.NotEqual(d, before, d.process.Process.Pid)
		assert.Equal(d, "replayed pay-order-1", d.pay("order-1", "never"))
	},

	"Restore a backup": func(d *drill) {
		d.pay("before", "never")
		d.pay("during", "after")
		assert.Contains(d, d.next(), "sound")
		d.pay("after", "never")
		d.end(os.Kill)
		d.start()
		d.file.run(0, "resolve", "--scope=acme", "during", "--as=completed", "--reason=found")

		assert.Contains(d, d.next(), "Would lose the work from ")
		assert.Regexp(d, `(?m)^unknown .* during `, d.next())
		assert.Equal(d, "replayed pay-before", d.pay("before", "never"))
		assert.Equal(d, "charged pay-after", d.pay("after", "never"))
		assert.Equal(d, 2, d.charges("after"), "this is what a restore forgets")
	},

	"Accept a loss": func(d *drill) {
		d.pay("before", "never")
		d.file.sh("onceward backup nightly.db")
		d.pay("after", "never")
		d.end(syscall.SIGTERM)
		d.file.sh(`cp nightly.db "$ONCEWARD_DB"`)
		d.start()
		assert.Equal(d, "replayed pay-before", d.pay("before", "never"))
		assert.Contains(d, d.pay("after", "never"), "it is a backup")
		assert.Equal(d, 1, d.charges("after"))

		assert.Contains(d, d.next(), "Restored. The store has lost the work from ")
		assert.Equal(d, "charged pay-new", d.pay("new", "never"))
	},
}

func TestTheRunbooksCommandsDoWhatItSays(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("the runbook is for Unix")
	}
	needProgram(t, "sh")
	page, err := os.ReadFile("../docs/operations.md")
	require.NoError(t, err)
	blocks, played := map[string][]string{}, map[string]bool{}
	for section := range strings.SplitSeq(string(page), "\n## ") {
		heading, _, _ := strings.Cut(section, "\n")
		for _, m := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(section, -1) {
			blocks[heading] = append(blocks[heading], m[1])
		}
	}
	for name, play := range drills {
		heading, _, _ := strings.Cut(name, "/")
		played[heading] = true
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newStoreFile(t)
			d := &drill{t, startService(t, filepath.Dir(f.path), f.path), f, blocks[heading]}
			play(d)
			assert.Empty(t, d.blocks, "every block is run")
		})
	}
	for heading := range blocks {
		assert.True(t, played[heading], "no drill runs the commands of %q", heading)
	}
}
