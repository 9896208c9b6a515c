package platforms

import (
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"path/filepath"
	"strings"
	"sync"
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

	// The systems have most files in common, so each file is parsed once.
	files := token.NewFileSet()
	var parsed sync.Map
	parse := func(_ *token.FileSet, name string, source []byte) (*ast.File, error) {
		if file, ok := parsed.Load(name); ok {
			return file.(*ast.File), nil
		}
		file, err := parser.ParseFile(files, name, source, parser.SkipObjectResolution)
		if err != nil {
			return nil, err
		}
		if !ours(name) {
			keepOnlyTypes(file)
		}
		parsed.Store(name, file)
		return file, nil
	}

	for _, target := range []string{"linux/arm", "linux/arm64", "darwin/arm64", "windows/amd64"} {
		t.Run(target, func(t *testing.T) {
			system, processor, _ := strings.Cut(target, "/")
			loaded, err := packages.Load(&packages.Config{
				Mode:      packages.LoadAllSyntax &^ packages.NeedTypesInfo,
				Dir:       root,
				Env:       append(os.Environ(), "CGO_ENABLED=0", "GOOS="+system, "GOARCH="+processor),
				Fset:      files,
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

// keepOnlyTypes removes what no importer of the file depends on: the bodies of functions, and the
// elements of tables.
func keepOnlyTypes(file *ast.File) {
	ast.Inspect(file, func(node ast.Node) bool {
		switch node := node.(type) {
		case *ast.FuncDecl:
			node.Body = nil
		case *ast.FuncLit:
			node.Body.List = nil
		case *ast.CompositeLit:
			if !isSizedByElements(node) {
				node.Elts = nil
			}
		}
		return true
	})
}

// isSizedByElements reports whether the literal is an array written as [...]T{}.
func isSizedByElements(literal *ast.CompositeLit) bool {
	array, ok := literal.Type.(*ast.ArrayType)
	if !ok {
		return false
	}
	_, ok = array.Len.(*ast.Ellipsis)
	return ok
}
