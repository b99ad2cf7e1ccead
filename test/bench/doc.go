// Package bench holds the benchmarks that docs/performance.md and docs/migrations.md publish. They need Linux.
// Each alternates what it compares within one run, and prints medians. ROUNDS and RUN_SECONDS set their length.
package bench
