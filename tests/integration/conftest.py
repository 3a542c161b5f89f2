collect_ignore_glob = ["on_*.py"]  # test_checkpoints.py runs them.
