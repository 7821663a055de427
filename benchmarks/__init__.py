"""Times each job beside its fastest peer. Run `python -m benchmarks [word ...]`."""
