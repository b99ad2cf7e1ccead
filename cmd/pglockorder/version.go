package main

import (
	"fmt"
	"runtime"
	"runtime/debug"
)

// version is set by the linker in a release. Otherwise Go's own stamp stands in.
var version string

type versionCommand struct{}

func (versionCommand) Run() error {
	if build, ok := debug.ReadBuildInfo(); ok && version == "" {
		version = stampOf(build)
	}
	_, err := fmt.Printf("pglockorder %s (%s, %s/%s)\n", version, runtime.Version(), runtime.GOOS, runtime.GOARCH)
	return err
}

// stampOf returns the module's version, or the commit where Go gives a build from a clone none.
func stampOf(build *debug.BuildInfo) string {
	const short = 12
	for _, setting := range build.Settings {
		if setting.Key == "vcs.revision" && build.Main.Version == "(devel)" {
			return setting.Value[:min(len(setting.Value), short)]
		}
	}
	return build.Main.Version
}
