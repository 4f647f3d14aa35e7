"""Benchmarks, not timed tests: see docs/performance.md. Run them with `make bench`."""
