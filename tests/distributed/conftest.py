collect_ignore_glob = ["*on_gloo.py", "on_mpi.py"]  # test_launch.py runs them.
