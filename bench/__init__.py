"""Benchmarks. `python -m bench` times every rule, and `python -m bench.gpu_check` tests and times a card."""
