// Package layout_test holds the source to the layout that docs/architecture.md describes.
package layout_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"testing"
)

// layers lists the top folders from the lowest up. Code may import its own folder, and those before it.
var layers = []string{
	"policy",
	"wire",
	"internal/limit",
	"internal/pool",
	"config",
	"internal/event",
	"internal/sql",
	"internal/telemetry",
	"internal/audit",
	"internal/waits",
	"internal/connection",
	"internal/guard",
	"internal/ui",
	"proxy",
	"internal/testbed",
	"internal/cli",
	"cmd",
}

func layerOf(folder string) int {
	return slices.IndexFunc(layers, func(layer string) bool { return strings.HasPrefix(folder+"/", layer+"/") })
}

// sources parses the program's files, without its tests. The keys are their paths from the module's root.
func sources(t *testing.T) map[string]*ast.File {
	root := os.DirFS("../..")
	files := map[string]*ast.File{}
	for _, top := range []string{"cmd", "config", "internal", "policy", "proxy", "wire"} {
		err := fs.WalkDir(root, top, func(name string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
				return err
			}
			files[name], err = parser.ParseFile(token.NewFileSet(), path.Join("../..", name), nil, 0)
			return err
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	return files
}

func TestNoImportPointsUpward(t *testing.T) {
	for name, file := range sources(t) {
		own := layerOf(path.Dir(name))
		if own < 0 {
			t.Errorf("%s is in none of the layers", name)
		}
		for _, spec := range file.Imports {
			imported, isOurs := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), "pglockorder/")
			if isOurs && layerOf(imported) > own {
				t.Errorf("%s imports %s", name, imported)
			}
		}
	}
}

func TestEachExportedTypeHasANameOfItsOwn(t *testing.T) {
	declaredIn := map[string]string{}
	for name, file := range sources(t) {
		if strings.HasPrefix(name, "internal/testbed/") {
			continue // its types are the tests' handles on the program's, and have the same names
		}
		ast.Inspect(file, func(node ast.Node) bool {
			if spec, isType := node.(*ast.TypeSpec); isType && spec.Name.IsExported() {
				if other, taken := declaredIn[spec.Name.Name]; taken && other != path.Dir(name) {
					t.Errorf("%s is a type in both %s and %s", spec.Name, other, path.Dir(name))
				}
				declaredIn[spec.Name.Name] = path.Dir(name)
			}
			return true
		})
	}
}
