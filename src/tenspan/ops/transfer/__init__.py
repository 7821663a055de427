"""Copies that pass through pinned staging buffers."""
