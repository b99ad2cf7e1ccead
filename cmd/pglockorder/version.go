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
		version = build.Main.Version
	}
	_, err := fmt.Printf("pglockorder %s (%s, %s/%s)\n", version, runtime.Version(), runtime.GOOS, runtime.GOARCH)
	return err
}
