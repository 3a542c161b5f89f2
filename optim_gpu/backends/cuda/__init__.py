"""Runs plans on a GPU, through CuPy."""
