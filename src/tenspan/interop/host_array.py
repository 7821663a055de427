"""Host memory that comes by the buffer protocol or NumPy's array interface, as an ndarray."""

import types
from typing import Any

import numpy as np


class _Lent(np.ndarray):
    __slots__ = ("lender",)


def from_buffer(source: Any, may_copy: bool) -> np.ndarray:
    view = memoryview(source)  # stops a bytearray from moving
    if view.suboffsets:
        if not may_copy:
            raise BufferError(
                "cannot share this buffer: its rows are reached through pointers; "
                "pass copy=True for a copy"
            )
        view = memoryview(view.tobytes()).cast(view.format, view.shape)  # type: ignore[call-overload]
    # Where its request fails, NumPy would otherwise read the view as a list of numbers.
    array = np.asarray(view, copy=False)
    return _collectable(array.view(np.uint8) if array.dtype == "S1" else array, source, view)


def from_interface(source: Any, interface: dict[str, Any]) -> np.ndarray:
    refuse_mask(interface)  # NumPy ignores it
    data = interface.get("data")
    if data is not None and not isinstance(data, tuple):
        # NumPy releases this buffer at once, but keeps the view, which stops it from moving.
        interface = interface | {"data": memoryview(data)}
    lender = types.SimpleNamespace(source=source, __array_interface__=interface)
    return _collectable(np.asarray(lender), source, lender)


def refuse_mask(interface: dict[str, Any]) -> None:
    if interface.get("mask") is not None:
        raise BufferError("a tensor cannot carry this array's mask; fill the masked elements")


def _collectable(array: np.ndarray, source: object, lender: object) -> np.ndarray:
    """`source` may keep its own import, and NumPy hides an array's base from the collector."""
    if not hasattr(source, "__dict__"):
        return array
    lent = np.asarray(types.SimpleNamespace(__array_interface__=array.__array_interface__))
    lent = lent.view(array.dtype, _Lent)
    lent.lender = lender  # type: ignore[attr-defined]
    return lent
