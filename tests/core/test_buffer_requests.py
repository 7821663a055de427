"""Every request of the buffer protocol, answered as CPython's own exporter answers it."""

import ctypes as c
import itertools
import struct

import numpy as np
import pytest

import tenspan as ts

WRITABLE, FORMAT, ND = 0x1, 0x4, 0x8
STRUCTURES = {
    "SIMPLE": 0, "ND": 0x8, "STRIDES": 0x18, "C_CONTIGUOUS": 0x38, "F_CONTIGUOUS": 0x58,
    "ANY_CONTIGUOUS": 0x98, "INDIRECT": 0x118,
}  # fmt: skip
LAYOUTS = {
    "rows": lambda a: a,
    "columns": lambda a: a.T,
    "gaps": lambda a: a[:, ::2],
    "reversed": lambda a: a[::-1],
    "one row": lambda a: a[1],
    "rank 0": lambda a: a[1, 2, ...],
    "rank 64": lambda a: a.reshape((1,) * 62 + a.shape),
    "empty": lambda a: a[:0],
    "repeats": lambda a: np.broadcast_to(a[0], (2, 4)),
    "read-only": lambda a: np.broadcast_to(a, a.shape),
}


class Buffer(c.Structure):
    _fields_ = (
        ("buf", c.c_void_p), ("obj", c.c_void_p), ("len", c.c_ssize_t), ("itemsize", c.c_ssize_t),
        ("readonly", c.c_int), ("ndim", c.c_int), ("format", c.c_char_p),
        ("shape", c.POINTER(c.c_ssize_t)), ("strides", c.POINTER(c.c_ssize_t)),
        ("suboffsets", c.c_void_p), ("internal", c.c_void_p),
    )  # fmt: skip


get_buffer = c.PYFUNCTYPE(c.c_int, c.py_object, c.c_void_p, c.c_int)(
    ("PyObject_GetBuffer", c.pythonapi)
)
release_buffer = c.PYFUNCTYPE(None, c.c_void_p)(("PyBuffer_Release", c.pythonapi))


def answer(exporter, flags):
    view = Buffer(obj=1, suboffsets=1)
    try:
        get_buffer(exporter, c.byref(view), flags)
    except BufferError:
        return "refused", view.obj
    fields = {
        name: getattr(view, name)
        for name in ("len", "itemsize", "readonly", "ndim", "format", "suboffsets")
    }
    fields["buf"] = view.buf if view.len else view.buf is not None
    for name in ("shape", "strides"):
        fields[name] = getattr(view, name)[: view.ndim] if getattr(view, name) else None
    release_buffer(c.byref(view))
    return fields


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_request_is_answered_as_a_memoryview_answers_it(layout):
    array = LAYOUTS[layout](np.arange(12, dtype="int16").reshape(3, 4))
    for (name, structure), extra in itertools.product(
        STRUCTURES.items(), (0, WRITABLE, FORMAT, WRITABLE | FORMAT)
    ):
        if extra & FORMAT and not structure & ND:
            continue  # the protocol has no such request
        flags = structure | extra
        assert answer(ts.asarray(array), flags) == answer(memoryview(array), flags), (name, extra)


@pytest.mark.parametrize("code", "?bBhHiIlLqQnNefd")
def test_each_format_keeps_its_meaning(code):
    packed = struct.pack(f"2{code}", 1, 0)
    dtype = np.dtype(code)
    t = ts.asarray(memoryview(np.frombuffer(packed, dtype)))
    view = memoryview(t)
    assert (t.dtype.name, view.itemsize) == (dtype.name, struct.calcsize(view.format))
    assert struct.unpack(f"2{view.format}", view) == (1, 0)
