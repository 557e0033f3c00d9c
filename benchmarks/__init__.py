"""The scoreboard. `python -m benchmarks --help` and docs/benchmarks.md say how to use it."""
