"""Comparing a tensor that is spread over the ranks of a distributed job."""
