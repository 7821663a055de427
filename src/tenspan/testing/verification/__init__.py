"""Verifying a run: first measuring it against the golden, then judging by a policy."""
