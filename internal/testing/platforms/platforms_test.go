package platforms

import (
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/tools/go/packages"
)

// Compiling for another system starts with its whole standard library, and takes a minute.
// Checking types finds the same mistakes in a second or two.
func TestTheCodeIsValidOnOtherSystems(t *testing.T) {
	root, err := filepath.Abs("../../..")
	require.NoError(t, err)
	ours := func(file string) bool { return strings.HasPrefix(file, root+string(filepath.Separator)) }

	// Only our own functions need their bodies checked.
	parse := func(files *token.FileSet, name string, source []byte) (*ast.File, error) {
		file, err := parser.ParseFile(files, name, source, parser.SkipObjectResolution)
		if err != nil || ours(name) {
			return file, err
		}
		for _, declaration := range file.Decls {
			if function, ok := declaration.(*ast.FuncDecl); ok {
				function.Body = nil
			}
		}
		return file, nil
	}

	for _, target := range []string{"linux/arm", "linux/arm64", "darwin/arm64", "windows/amd64"} {
		t.Run(target, func(t *testing.T) {
			system, processor, _ := strings.Cut(target, "/")
			loaded, err := packages.Load(&packages.Config{
				Mode:      packages.LoadAllSyntax &^ packages.NeedTypesInfo,
				Dir:       root,
				Env:       append(os.Environ(), "CGO_ENABLED=0", "GOOS="+system, "GOARCH="+processor),
				ParseFile: parse,
			}, "./...")
			require.NoError(t, err)
			require.NotEmpty(t, loaded)
			for _, p := range loaded {
				assert.Empty(t, p.Errors, p.PkgPath)
			}
		})
	}
}
