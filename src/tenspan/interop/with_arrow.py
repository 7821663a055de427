"""Taking memory from Arrow."""

import sys


def is_arrow_array(candidate: object) -> bool:
    """Arrow's arrays are immutable, though the capsules of older releases do not say so."""
    return isinstance(candidate, getattr(sys.modules.get("pyarrow"), "Array", ()))
