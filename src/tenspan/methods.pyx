"""The calls that write and convert a `Tensor`, compiled so that small tensors cost little."""

from tenspan._core.geometry cimport is_row_major
from tenspan._core.handle cimport Handle, select, snapshot
from tenspan.interop.intake cimport operand
from tenspan.ops.copy cimport converted, copy_into, is_unchanged_by
from tenspan.ops.fill cimport assign
from tenspan.ops.power cimport power


def set_items(Handle self not None, key, value, /):
    """Writes `value` to a view, broadcast by NumPy's rules."""
    cdef Handle t = select(self, key)
    assign(t, operand(value, None, t.element), None)


def fill(Handle self not None, value, *, stream=None):
    """Sets every element to `value`, cast by the rules of `astype`, and returns the tensor."""
    cdef Handle t = snapshot(self), scalar = operand(value, stream, t.element)
    if scalar.count != 1:
        raise ValueError(f"fill takes one value, not shape {scalar.shape}; use t[...] = value")
    assign(t, scalar, stream)
    return self


def copy_from(Handle self not None, src, *, stream=None):
    """Copies `src`, of the same shape and any strides, dtype and device. They may overlap.

    It returns this tensor.
    """
    cdef Handle t = snapshot(self)
    copy_into(t, operand(src, stream, t.element), False, stream)
    return self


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
    if is_row_major(t.extents, t.steps, t.rank):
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
