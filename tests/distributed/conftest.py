collect_ignore_glob = ["on_*.py", "*_on_gloo.py"]  # test_launch.py runs them.
