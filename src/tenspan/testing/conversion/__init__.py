"""Checking that a converted or quantised checkpoint still holds the original's weights.

`checkpoints` and `ggufs` read a weight and say by which `rounding` it was stored. `llama_cpp` knows
how its converter renames and rearranges them, and `pairing` uses that. `judging` holds each pair to
its rounding, `causes` looks across the weights that fail, and `weights` runs it all.
"""
