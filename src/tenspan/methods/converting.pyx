"""Making one tensor from another's elements."""

from tenspan._core.geometry cimport is_row_major
from tenspan._core.handle cimport Handle, snapshot
from tenspan.interop.intake cimport operand
from tenspan.ops.copy cimport converted, is_unchanged_by
from tenspan.ops.power cimport power


def to(Handle self not None, device=None, dtype=None, *, stream=None):
    """The tensor on `device` and of `dtype`: a view if nothing changes, else a copy."""
    cdef Handle t = snapshot(self)
    return t if is_unchanged_by(t, device, dtype) else converted(t, device, dtype, False, stream)


def astype(Handle self not None, dtype, saturate=False, *, stream=None):
    """A copy of another dtype, rounded once to nearest even. `saturate` clamps overflow."""
    return converted(snapshot(self), None, dtype, saturate, stream)


def contiguous(Handle self not None, *, stream=None):
    """A view if the tensor is contiguous, else a contiguous copy."""
    cdef Handle t = snapshot(self)
    if is_row_major(t.c_shape, t.c_strides, t.rank):
        return t
    return converted(t, None, None, False, stream)


def copy(Handle self not None, *, stream=None):
    """A contiguous, writable copy on the same device."""
    return converted(snapshot(self), None, None, False, stream)


def raised(Handle self not None, exponent, /):
    """`tenspan.pow(self, exponent)`."""
    return power(snapshot(self), exponent)


def pow(t, exponent, *, stream=None):
    """Each element raised to `exponent`, in the same dtype."""
    return power(operand(t, stream), exponent, stream)
