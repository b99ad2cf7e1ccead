package throwaway

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
)

// usualPlaces are where Debian, Red Hat, Homebrew and Postgres.app keep the server, which is seldom on the PATH.
var usualPlaces = []string{
	"/usr/lib/postgresql/1[4-9]/bin", "/usr/pgsql-1[4-9]/bin",
	"/opt/homebrew/opt/postgresql@1[4-9]/bin", "/usr/local/opt/postgresql@1[4-9]/bin",
	"/Applications/Postgres.app/Contents/Versions/1[4-9]/bin",
}

// Programs finds the folder with initdb and postgres: PG_BIN, else on the PATH, else the newest in a usual place.
func Programs() (string, error) {
	candidates := []string{"initdb"}
	for _, pattern := range usualPlaces {
		found, _ := filepath.Glob(filepath.Join(pattern, "initdb")) // the patterns are valid
		slices.Reverse(found)
		candidates = append(candidates, found...)
	}
	if dir := os.Getenv("PG_BIN"); dir != "" {
		candidates = []string{filepath.Join(dir, "initdb")}
	}
	for _, candidate := range candidates {
		path, err := exec.LookPath(candidate)
		if err == nil {
			path, err = filepath.EvalSymlinks(path)
		}
		if err == nil {
			_, err = os.Stat(filepath.Join(filepath.Dir(path), "postgres"))
		}
		if err == nil {
			return filepath.Abs(filepath.Dir(path))
		}
	}
	return "", errors.New("cannot find PostgreSQL's initdb and postgres; install them (apt-get install postgresql, " +
		"or brew install postgresql@18), or set PG_BIN to their folder")
}
