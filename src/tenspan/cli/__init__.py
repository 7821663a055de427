"""The `tenspan` program: one command a file."""
