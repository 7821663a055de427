"""Copying chosen blocks of a paged cache."""
