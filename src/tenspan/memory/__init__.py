"""Pools, statistics and growth in place."""
