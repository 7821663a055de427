"""What a header needs checked for each tensor. In Python it takes as long as a short read."""

from libc.stdint cimport int64_t

from tenspan._core.geometry cimport MAX_RANK, multiply_overflows

cdef int64_t TOO_MANY = <int64_t>1 << 56


class RepeatedNameError(ValueError):
    """Its argument is the name."""


def without_repeats(list pairs not None):
    """An `object_pairs_hook`."""
    cdef dict found = {}
    for name, value in pairs:
        if name in found:
            raise RepeatedNameError(name)
        found[name] = value
    return found


def shape_fault(shape):
    """Why no tensor can have this shape, or None."""
    if not isinstance(shape, (tuple, list)):
        return "is not a list of lengths from 0 up"
    cdef int64_t count = 1
    for length in shape:
        if type(length) is not int or length < 0:
            return "is not a list of lengths from 0 up"
        if length >= TOO_MANY or multiply_overflows(count, max(<int64_t>length, 1), &count):
            count = TOO_MANY
    if len(shape) > MAX_RANK:
        return f"has {len(shape)} axes, over the limit of {<int>MAX_RANK}"
    return "is larger than any memory" if count >= TOO_MANY else None
