"""Judging each tensor of a port on the port's own inputs.

`replay.py` runs the stages in order. `reference` runs the model on the `calls`. `matching` finds
the port's value for each output, by name or through a `survey` of values, and `layouts` arranges
it. `passes` substitutes those values in the model and its twins, `noise` turns the twins' errors
into limits, and `doubts` says when the result proves nothing.
"""
