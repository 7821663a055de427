"""Writing to a tensor's elements."""

from tenspan._core.handle cimport Handle, select, snapshot
from tenspan.interop.intake cimport operand
from tenspan.ops.copy cimport copy_into
from tenspan.ops.fill cimport assign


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
