collect_ignore_glob = ["on_*.py"]  # test_launch.py runs them.
