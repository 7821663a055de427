"""Raw memory with counted deleters, and independent ways to read a tensor back."""

import ctypes

import numpy as np

import tenspan as ts

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
libc.malloc.argtypes = [ctypes.c_size_t]


class Lender:
    """Lends memory on a device, and notes each address that comes back."""

    def __init__(self, device="cpu", count=16):
        self.backing = ts.asarray(np.arange(count, dtype="float32"), device=device, copy=True)
        self.ptr = self.backing.ptr
        self.freed = []
        read(self.backing)  # from_blob cannot see the upload

    def wrap(self, shape=(4,), **options):
        return ts.from_blob(self.ptr, shape, ts.float32, deleter=self.freed.append, **options)

    def freed_by_now(self):
        if self.backing.device.kind != "cpu":
            ts.trim()  # with GPU work pending, a deleter may wait until then
        return self.freed


def read(t):
    return t.to_numpy(copy=True)


def on(device, array):
    return ts.asarray(array, device=device, copy=True)


def assert_holds(t, expected):
    np.testing.assert_array_equal(read(t), expected, strict=True)


def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * 4096
