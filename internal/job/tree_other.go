//go:build unix && !linux

package job

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
)

func executable() (string, error) { return os.Executable() }

// adopt does nothing: here an orphan goes to init, and is found only by its process group.
func adopt(*syscall.SysProcAttr) {}

func childrenByParent() map[int][]int {
	children := map[int][]int{}
	// The error is no guide, since reap may be the one to wait for ps.
	table, _ := exec.Command("/bin/ps", "-A", "-o", "pid=", "-o", "ppid=").Output()
	for line := range strings.Lines(string(table)) {
		var pid, parent int
		if _, err := fmt.Sscan(line, &pid, &parent); err == nil {
			children[parent] = append(children[parent], pid)
		}
	}
	return children
}
