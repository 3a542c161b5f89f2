collect_ignore_glob = ["on_*.py"]  # Other tests start them, in several processes.
