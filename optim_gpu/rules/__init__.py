"""One file for each rule: its options, its state, its NumPy formula, its class and its function."""
