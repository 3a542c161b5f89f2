"""Tests and times a GPU with what is installed, in parts that add up to one report."""
