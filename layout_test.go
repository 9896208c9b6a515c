package onceward_test

import (
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	module = "github.com/onceward/onceward"
	bolt   = "go.etcd.io/bbolt"
)

// TestImportsFollowTheRules holds the table in docs/internals/architecture.md.
func TestImportsFollowTheRules(t *testing.T) {
	t.Parallel()
	out, err := exec.CommandContext(t.Context(), "go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./...").Output()
	require.NoError(t, err)
	imports := map[string][]string{}
	for line := range strings.Lines(strings.NewReplacer(module+"/", "./", module, ".").Replace(string(out))) {
		fields := strings.Fields(line)
		imports[fields[0]] = fields[1:]
	}
	under := func(path, folder string) bool { return path == folder || strings.HasPrefix(path, folder+"/") }
	ours := func(path string) bool { return under(path, ".") }
	standard := func(path string) bool { return !strings.Contains(strings.Split(path, "/")[0], ".") }
	// A leaf is an internal package that knows nothing of the store or its engine.
	var leaf func(string) bool
	leaf = func(path string) bool {
		return under(path, "./internal") && !under(path, "./internal/filestore") &&
			!slices.ContainsFunc(imports[path], func(next string) bool { return ours(next) && next != "./driver" && next != "./oncekey" && !leaf(next) })
	}
	adapter := func(also ...string) func(string) bool {
		return func(path string) bool {
			return !ours(path) || path == "." || path == "./driver" || leaf(path) || slices.Contains(also, path)
		}
	}

	rules := map[string]func(imported string) bool{
		"./driver":  standard,
		"./oncekey": func(path string) bool { return !ours(path) },
		"./internal/filestore": func(path string) bool {
			return !ours(path) || path == "./driver" || under(path, "./internal/filestore") || leaf(path)
		},
		".": func(path string) bool {
			return path != "net/http" && (!ours(path) || path == "./driver" || path == "./oncekey" || path == "./internal/filestore" || leaf(path))
		},
		"./oncehttp":       adapter("./adapter"),
		"./oncesql":        adapter("./oncehttp", "./outbox"),
		"./onceprom":       adapter(),
		"./outbox":         adapter(),
		"./postgres":       adapter("./outbox"),
		"./admin":          adapter("./internal/operator"),
		"./internal/proxy": adapter("./oncehttp"),
	}
	for name, imported := range imports {
		inEngine := under(name, "./internal/filestore")
		rule := rules[name]
		if inEngine {
			rule = rules["./internal/filestore"]
		}
		for _, path := range imported {
			assert.True(t, rule == nil || rule(path), "%s imports %s", name, path)
			assert.True(t, !under(path, bolt) || inEngine, "%s imports %s", name, path)
		}
	}
	for name := range rules {
		assert.Contains(t, imports, name)
	}
}

func TestTheRootStaysSmallEnoughToSeeAtOnce(t *testing.T) {
	files, err := filepath.Glob("*.go")
	require.NoError(t, err)
	files = slices.DeleteFunc(files, func(name string) bool { return strings.HasSuffix(name, "_test.go") })
	assert.LessOrEqual(t, len(files), 20)
}
