"""What `python -m torchops` and the perf suite share. Not imported by the operators."""
