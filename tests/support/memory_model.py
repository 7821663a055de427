"""The NumPy model of tensors that the state machines keep.

A `Memory` models one allocation, and a `Holder` one tensor or export on it.
"""

from dataclasses import dataclass, field

import numpy as np

import tenspan as ts

VIEWS = {
    "all": (lambda t: t[...],) * 2,
    "tail": (lambda t: t[1:],) * 2,
    "reversed": (lambda t: t[::-1],) * 2,
    "alternate": (lambda t: t[..., ::2],) * 2,
    "nothing": (lambda t: t[:0],) * 2,
    "last": (lambda t: t[-1, ...],) * 2,
    "transposed": (lambda t: t.permute(tuple(range(t.ndim))[::-1]), lambda a: a.T),
    "many axes": (lambda t: t[(None,) * max(8 - t.ndim, 0)],) * 2,
    "flat": (ts.Tensor.flatten, lambda a: np.reshape(a, -1, copy=False)),
    "broadcast": (lambda t: t.broadcast_to(t.shape), lambda a: np.broadcast_to(a, a.shape)),
    "readonly": (ts.Tensor.as_readonly, lambda a: np.broadcast_to(a, a.shape)),
    "asarray": (ts.asarray, lambda a: a[...]),
}


@dataclass(eq=False)
class Memory:
    address: int
    elements: np.ndarray
    written: int  # the elements from here on are not initialised
    pool: object = None
    counted: int = 0
    is_lent: bool = False
    in_a_cycle: bool = False
    returns: list = field(default_factory=list)
    owner: object = None
    last_route: object = None


@dataclass(eq=False)
class Holder:
    held: object
    kind: str
    memory: Memory
    model: np.ndarray
    route: object = field(default_factory=object)  # an import starts another
    room: np.ndarray = None  # what `resize` reaches in place
    growth: str = None
    pool: object = None
    source: object = None  # a TorchView's torch tensor
    lane: tuple = (0, False)

    def __post_init__(self):
        if self.room is None and self.model.flags.c_contiguous:
            self.room = self.model.reshape(-1)

    @property
    def address(self):
        return self.memory.address + self.model.ctypes.data - self.memory.elements.ctypes.data


def assert_same(actual, model):
    assert (actual.shape, actual.dtype) == (model.shape, model.dtype)
    assert np.array_equal(actual, model), f"{actual} should be {model}"
