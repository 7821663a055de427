"""The tests, laid out as the package is. Their helpers are in `support`."""
