//go:build unix

package cli_test

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// proxyPage returns the proxy's guide, followed by the page that has its service for Node.
func proxyPage(t *testing.T) string {
	guide, err := os.ReadFile("../docs/proxy.md")
	require.NoError(t, err)
	node, err := os.ReadFile("../examples/proxy/README.md")
	require.NoError(t, err)
	return string(guide) + string(node)
}

// proxyBlock returns the page's first block of code in a language.
func proxyBlock(t *testing.T, language string) string {
	block := regexp.MustCompile("(?s)```" + language + "\n(.*?)```").FindStringSubmatch(proxyPage(t))
	require.NotNil(t, block, language)
	return block[1]
}

// The page is followed as written, but for its ports.
func TestProxyQuickStart(t *testing.T) {
	for _, c := range []struct{ language, program, file string }{{"python", "python3", "service.py"}, {"js", "node", "service.mjs"}} {
		t.Run(c.program, func(t *testing.T) {
			for _, program := range []string{c.program, "curl"} {
				if _, err := exec.LookPath(program); err != nil {
					require.Empty(t, os.Getenv("ONCEWARD_TEST_NO_SKIP"), err)
					t.Skip(err)
				}
			}
			require.Contains(t, proxyPage(t), "`"+c.program+" "+c.file+"`")
			dir := t.TempDir()
			shell := func(script string) *exec.Cmd {
				cmd := exec.Command("sh", "-c", script)
				cmd.Dir, cmd.Env = dir, append(os.Environ(), "no_proxy=*")
				return cmd
			}
			free, err := net.Listen("tcp", "127.0.0.1:0")
			require.NoError(t, err)
			_, port, _ := net.SplitHostPort(free.Addr().String())
			p := awaitProxy(t, shell("exec "+strings.NewReplacer("3000", port, "8080", "0").Replace(proxyBlock(t, "sh"))))

			require.NoError(t, os.WriteFile(filepath.Join(dir, c.file), []byte(strings.ReplaceAll(proxyBlock(t, c.language), "3000", port)), 0o600))
			require.NoError(t, free.Close())
			startUntilCleanup(t, shell("exec "+c.program+" "+c.file))
			require.Eventually(t, func() bool {
				conn, err := net.Dial("tcp", free.Addr().String())
				return err == nil && conn.Close() == nil
			}, time.Minute, 10*time.Millisecond)

			var typed, shown string
			for line := range strings.Lines(strings.ReplaceAll(proxyBlock(t, "console"), "127.0.0.1:8080", p.addr)) {
				if command, ok := strings.CutPrefix(line, "$ "); ok {
					typed += command
				} else {
					shown += line
				}
			}
			out, err := shell(typed).CombinedOutput()
			assert.NoError(t, err)
			assert.Equal(t, shown, strings.ReplaceAll(string(out), "\r", ""))
		})
	}
}
