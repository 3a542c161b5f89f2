"""Benchmarks of the full-batch solvers: `python -m bench.solvers`."""
