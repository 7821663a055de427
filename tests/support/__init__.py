"""Helpers, models and oracles that the tests share."""
