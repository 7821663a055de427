"""Exchanging memory with other libraries: one framework or protocol a file."""
