"""Runs plans in NumPy, without a compiler."""
