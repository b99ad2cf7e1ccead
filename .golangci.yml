version: "2"
run:
  timeout: 15m
  build-tags: [tools, image]
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - errorlint
    - misspell
    - nolintlint
    - unconvert
    - unparam
    - usestdlibvars
    - wastedassign
  settings:
    errcheck:
      # They fail the test themselves, and return the error only for a closer look.
      exclude-functions:
        - (*pglockorder/internal/testbed.Conn).Fails
        - (*pglockorder/internal/testbed.Pending).Fails
    misspell:
      ignore-rules: [analyses]
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
