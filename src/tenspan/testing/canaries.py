"""The known faults that a golden carries, so that a check can learn what it could not see."""

from tenspan.testing.precisions import INT4_BLOCKS, Precision

TEMPERATURE = 1.05

# What reports call each one, by the name under which a golden stores it.
CANARIES = {
    "weights": "4-bit weights",
    "slot": "one lost cache slot",
    "window": "a lost window",
    "positions": "positions off by one",
    "temperature": f"a temperature of {TEMPERATURE}",
    "experts": "two swapped experts",
}


def is_gross(canary: str, precision: Precision) -> bool:
    """Whether a check that would pass this fault shows nothing worth calling a pass."""
    return canary == "window" or (canary == "weights" and precision.weights != INT4_BLOCKS)
