import ctypes
import gc
import sys
import weakref

import cffi
import numpy as np
import pytest

import tenspan as ts
from tests.support.memory import Lender, libc, resident_bytes


def test_the_device_is_detected(device):
    lender = Lender(device)
    t = lender.wrap((2, 2))
    assert (t.ptr, t.device.kind, t.tolist()) == (lender.ptr, device, [[0, 1], [2, 3]])
    assert lender.wrap(device=device).device == t.device


def test_strides_may_be_zero_or_negative(device):
    lender = Lender(device)
    for options in ({"strides": (0, -2)}, {"byte_strides": (0, -8)}):
        t = ts.from_blob(lender.ptr + 16, (2, 3), "float32", **options)
        assert (t.strides, t.tolist()) == ((0, -2), [[4, 2, 0]] * 2)
    assert lender.wrap((1, 2), strides=(77, 1)).strides == (77, 1)


def test_every_kind_of_pointer():
    ffi = cffi.FFI()
    values = (ctypes.c_float * 2)(1, 2)
    address = ctypes.addressof(values)
    pointers = [
        address,
        np.uint64(address),
        values,
        ctypes.byref(values),
        ctypes.c_void_p(address),
        ctypes.cast(values, ctypes.POINTER(ctypes.c_float)),
        ffi.cast("float*", address),
    ]
    assert {ts.from_blob(pointer, 2, "float32").ptr for pointer in pointers} == {address}


def test_a_pointer_that_owns_its_memory_is_kept():
    values = cffi.FFI().new("int[]", [1, 2, 3])
    alive = weakref.ref(values)
    t = ts.from_blob(values, 3, "int32")
    values[1] = 9
    del values
    assert alive() is not None
    assert t.tolist() == [1, 9, 3]


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"ptr": 0}, ValueError, "null"),
        ({"ptr": None}, ValueError, "null"),
        ({"ptr": 0, "shape": 0, "capacity": 4}, ValueError, "null"),
        ({"ptr": -8}, ValueError, "restype"),
        ({"ptr": 2**64}, ValueError, "not an address"),
        ({"ptr": 2**64 - 8}, ValueError, "overflows"),
        ({"ptr": b"text"}, TypeError, "asarray"),
        ({"ptr": np.ones(1, int)}, TypeError, "asarray"),
        ({"shape": (2**32, 2**32)}, ValueError, "overflows"),
        ({"strides": (2**61,)}, ValueError, "overflows"),
        ({"strides": (-(2**58),)}, ValueError, "overflows"),
        ({"shape": 1, "strides": (2**62,)}, ValueError, "overflows"),
        ({"strides": (1, 1)}, ValueError, "each axis"),
        ({"byte_strides": (6,)}, ValueError, "whole"),
        ({"strides": (1,), "byte_strides": (4,)}, ValueError, "not both"),
        ({"capacity": 3}, ValueError, "below"),
        ({"capacity": 2**62}, ValueError, "capacity"),
        ({"layout": "CHW"}, ValueError, "NHWC"),
        ({"dtype": "half-ish"}, TypeError, "dtype"),
        ({"device": "cuda:63"}, ts.DeviceError, "GPU|cuda:63"),
        ({"stream": "fast"}, TypeError, "stream"),
    ],
)
def test_a_refused_pointer_is_not_deleted(arguments, error, cause):
    lender = Lender()
    defaults = {"ptr": lender.ptr, "shape": 4, "dtype": "float32", "deleter": lender.freed.append}
    with pytest.raises(error, match=cause):
        ts.from_blob(**defaults | arguments)
    gc.collect()
    assert lender.freed == []


def test_a_deleter_must_be_a_function():
    for bad, error in [(7, TypeError), (ctypes.CFUNCTYPE(None, ctypes.c_void_p)(), ValueError)]:
        with pytest.raises(error, match="deleter"):
            ts.from_blob(64, 0, "float32", deleter=bad)


@pytest.mark.gpu
def test_the_driver_is_believed_over_the_caller():
    for actual, stated in [
        ("cpu", "cuda"),
        ("cpu", "pinned"),
        ("cuda", "cpu"),
        ("managed", "cuda"),
    ]:
        with pytest.raises(ValueError, match=f"contradicts the driver.*is {actual}"):
            Lender(actual).wrap(device=stated)
    assert Lender("pinned").wrap(device="cpu").device.kind == "pinned"


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["pinned", "cuda", "managed"])
def test_an_extent_past_a_known_allocation_is_refused(kind):
    lender = Lender(kind)
    for options in ({"shape": 1 << 34}, {"capacity": 1 << 34}, {"strides": (-(1 << 28),)}):
        with pytest.raises(ValueError, match="past the allocation"):
            lender.wrap(**options)


def test_the_deleter_runs_once_after_the_last_user(device, no_gc):
    lender = Lender(device)
    t = lender.wrap()
    users = [t[1:], t[1:].to_torch(), t.__dlpack__(), t.__dlpack__(max_version=(1, 0))]
    if device != "cuda":
        users += [t.to_numpy()[1:], memoryview(t), np.from_dlpack(t)]
    users += [ts.asarray(users[1]), ts.from_dlpack(t)]
    del t
    while users:
        assert lender.freed_by_now() == []
        users.pop(0)
    assert lender.freed_by_now() == [lender.ptr]


def test_an_empty_tensor_still_gives_its_address_back():
    lender = Lender()
    assert lender.wrap((0,)).ptr == 0
    assert lender.freed == [lender.ptr]


def test_the_deleter_runs_before_the_owner_goes():
    events = []

    class Owner:
        def __del__(self):
            events.append("owner")

    ts.from_blob(64, 0, "int8", owner=Owner(), deleter=lambda ptr: events.append("deleter"))
    assert events == ["deleter", "owner"]


@pytest.mark.parametrize("failure", [RuntimeError, SystemExit])
def test_a_deleters_exception_goes_to_the_unraisable_hook(monkeypatch, failure):
    seen = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: seen.append(report.exc_type))

    def deleter(ptr):
        raise failure

    with pytest.raises(ZeroDivisionError):  # the tensor goes while this one is in flight
        [ts.from_blob(64, 0, "int8", deleter=deleter), 1 / 0]
    assert seen == [failure]


def test_c_functions_get_the_whole_address():
    seen = []
    ffi = cffi.FFI()
    address = 0x7F12_3456_7800
    from_ctypes = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(seen.append)
    from_cffi = ffi.callback("void(void*)", lambda p: seen.append(int(ffi.cast("size_t", p))))
    for deleter in (from_ctypes, from_cffi):
        ts.from_blob(address, 0, "int8", deleter=deleter)
    assert seen == [address] * 2


def test_libc_free_really_frees():
    ffi = cffi.FFI()
    ffi.cdef("void free(void*);")
    before = resident_bytes()
    for deleter in [libc.free, ffi.dlopen(None).free, ctypes.PyDLL(None).free] * 4:
        ts.from_blob(libc.malloc(64 << 20), 64 << 20, "uint8", deleter=deleter).fill(1)
    assert resident_bytes() - before < 32 << 20
