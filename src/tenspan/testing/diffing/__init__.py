"""Finding the first tensor at which two dumps differ by more than rounding.

`diff.py` runs the stages in order. `names` and `pairing` decide which tensors go together, `errors`
measures a pair, a rule from `rules` judges it, `hints` guesses the cause, and `growth` tells a
fault from rounding. `findings` holds the outcome, which `text` and `html` only display.
"""
