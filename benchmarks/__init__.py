"""The scoreboard. `python -m benchmarks --help` and the manual say how to use it."""
