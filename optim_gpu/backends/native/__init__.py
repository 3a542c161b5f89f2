"""Runs plans on a CPU, with the kernels compiled as C++."""
