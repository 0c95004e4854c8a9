"""What every run needs around its training loop: a directory, checkpoints, logs and a report."""
