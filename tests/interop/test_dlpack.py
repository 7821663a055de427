"""DLPack as a C producer and a C consumer see it."""

import ctypes as c
import gc
import itertools

import ml_dtypes
import numpy as np
import pytest

import tenspan as ts
from tenspan._core.allocate import observers
from tenspan._core.dlpack_out import to_capsule
from tests.support.common import needs
from tests.support.memory import Lender


class DLTensor(c.Structure):
    _fields_ = (
        ("data", c.c_void_p), ("device_type", c.c_int32), ("device_id", c.c_int32),
        ("ndim", c.c_int32), ("code", c.c_uint8), ("bits", c.c_uint8), ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)), ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    )  # fmt: skip


Deleter = c.CFUNCTYPE(None, c.c_void_p)  # called without the GIL
SetError = c.CFUNCTYPE(None, c.c_void_p, c.c_char_p, c.c_char_p)


class Versioned(c.Structure):
    _fields_ = (
        ("major", c.c_uint32), ("minor", c.c_uint32), ("manager", c.c_void_p),
        ("deleter", Deleter), ("flags", c.c_uint64), ("tensor", DLTensor),
    )  # fmt: skip


class Table(c.Structure):
    _fields_ = (
        ("major", c.c_uint32), ("minor", c.c_uint32), ("older", c.c_void_p),
        ("allocate", c.CFUNCTYPE(c.c_int, c.c_void_p, c.c_void_p, c.c_void_p, SetError)),
        ("export", c.PYFUNCTYPE(c.c_int, c.py_object, c.c_void_p)),
        ("build", c.PYFUNCTYPE(c.c_int, c.c_void_p, c.c_void_p)),
        ("borrow", c.PYFUNCTYPE(c.c_int, c.py_object, c.c_void_p)),
        ("current_stream", c.PYFUNCTYPE(c.c_int, c.c_int32, c.c_int32, c.c_void_p)),
    )  # fmt: skip


VERSIONED, TABLE_NAME = b"dltensor_versioned", b"dlpack_exchange_api"
new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(
    ("PyCapsule_New", c.pythonapi)
)
open_capsule = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(
    ("PyCapsule_GetPointer", c.pythonapi)
)
TABLE = Table.from_address(open_capsule(ts.Tensor.__dlpack_c_exchange_api__, TABLE_NAME))


def int64s(*values):
    return (c.c_int64 * len(values))(*values)


class Producer:
    def __init__(self, major=1, flags=0, **changes):
        self.values, self.deletions = (c.c_int32 * 7)(*range(7)), []
        fields = {"data": c.addressof(self.values), "device_type": 1, "ndim": 2, "bits": 32}
        fields |= {"lanes": 1, "shape": int64s(2, 3), "byte_offset": 4} | changes
        deleter = Deleter(self.deletions.append)
        self.managed = Versioned(major, 0, None, deleter, flags, DLTensor(**fields))

    def __dlpack__(self, **options):
        return new_capsule(c.addressof(self.managed), VERSIONED, None)


def test_an_import_takes_null_strides_an_offset_and_the_read_only_flag():
    producer = Producer(flags=1)
    t = ts.from_dlpack(producer)[1]
    assert (t.tolist(), t.readonly, producer.deletions) == ([4, 5, 6], True, [])
    del t
    assert producer.deletions == [c.addressof(producer.managed)]


@pytest.mark.parametrize(
    "fault",
    [
        {"major": 2},
        {"device_type": 10},
        {"code": 3},
        {"lanes": 4},
        {"ndim": 65},
        {"ndim": -1},
        {"data": None},
        {"shape": int64s(2, -3)},
        {"strides": int64s(2**62, 1)},
        {"shape": int64s(2, -(2**63)), "strides": int64s(1, 1)},
        {"ndim": 3, "shape": int64s(2**21, 2**21, 2**20), "strides": int64s(0, 0, 0)},
        {"ndim": 64, "shape": int64s(*[2] * 64), "strides": int64s(*[0] * 64)},
        {"data": None, "strides": int64s(3, 1)},
        {"data": 2**64 - 16, "strides": int64s(3, 1)},
        {"bits": 4, "flags": 4},
    ],
)
def test_a_refused_import_calls_the_deleter_once(fault):
    producer = Producer(**fault)
    with pytest.raises((BufferError, ValueError)):
        ts.asarray(producer)
    gc.collect()
    assert len(producer.deletions) == 1


@pytest.mark.parametrize("extent", [0, 1, 2, 2**23, 2**23 + 1, 2**36])
def test_an_import_counts_its_elements_at_any_size(extent):
    t = ts.asarray(Producer(shape=int64s(extent, 3), strides=int64s(0, 2)))
    assert (t.shape, t.strides, t.size) == ((extent, 3), (0, 2), 3 * extent)
    assert t[-1:].tolist() == [[1, 3, 5]][:extent]


def test_a_producers_copy_is_not_taken_for_sharing():
    with pytest.raises(BufferError, match="gives a copy"):
        ts.asarray(Producer(flags=2))
    assert ts.asarray(Producer(flags=2), copy=True).shape == (2, 3)


class Unconvertible(Producer):
    def __array__(self, dtype=None, copy=None):
        raise TypeError("NumPy has no such type")


@pytest.mark.parametrize("copy", [None, True])
@pytest.mark.parametrize("take", [ts.asarray, ts.from_dlpack])
@pytest.mark.parametrize(
    "make",
    [
        lambda: Producer(code=7, bits=8),
        lambda: Unconvertible(code=7, bits=8),
        lambda: np.zeros(2, np.longdouble),
        lambda: np.zeros(2, ml_dtypes.float8_e3m4),
    ],
)
def test_an_unknown_dtype_is_a_buffer_error_by_every_route(make, take, copy):
    with pytest.raises(BufferError, match="has no dtype for"):
        take(make(), copy=copy)


def test_old_producers_and_bare_capsules():
    source = np.arange(3)

    class Old:
        def __dlpack__(self, stream=None):
            return source.__dlpack__()

    capsule = source.__dlpack__()
    assert ts.asarray(Old()).ptr == ts.from_dlpack(capsule).ptr == source.ctypes.data
    with pytest.raises(ValueError, match="taken once"):
        ts.asarray(capsule)
    with pytest.raises(TypeError, match="DLPack"):
        ts.from_dlpack([1])


def test_an_export_says_what_it_is(device):
    t = ts.zeros((4, 6), "int4", device=device)[1:, :4].as_readonly()
    code = {"cpu": 1, "cuda": 2, "pinned": 3, "managed": 13}[device]
    assert t.__dlpack_device__() == (code, 0)
    for copy, flags in [(None, 1), (True, 2)]:
        capsule = t.__dlpack__(max_version=(1, 0), copy=copy)
        managed = Versioned.from_address(open_capsule(capsule, VERSIONED))
        seen = managed.tensor
        assert (managed.major, managed.flags, seen.device_type) == (1, flags, code)
        assert (seen.code, seen.bits, seen.lanes, seen.shape[:2]) == (0, 4, 1, [3, 4])
        assert (seen.data == t.ptr, seen.strides[:2]) == (not copy, [4 if copy else 6, 1])


def test_an_export_to_another_device_needs_a_copy(device):
    t = ts.full(2, 1, device=device)
    if device == "cuda":
        with pytest.raises(BufferError, match="copy=True"):
            np.from_dlpack(t, device="cpu")
    else:
        assert np.from_dlpack(t, device="cpu").ctypes.data == t.ptr
    assert np.from_dlpack(t, device="cpu", copy=True).tolist() == [1, 1]
    with pytest.raises(BufferError):
        t.__dlpack__(dl_device=(10, 0), copy=True)
    with pytest.raises(ValueError, match="stream=0"):
        t.__dlpack__(stream=0)


@pytest.mark.parametrize("copy", [None, False, True])
@pytest.mark.parametrize("dl_device", [(10, 0), (2, 999), (2, -1), (1, 1), (3, 1)])
def test_a_device_that_cannot_be_served_is_a_buffer_error(device, dl_device, copy):
    with pytest.raises(BufferError, match="cannot export to DLPack device"):
        ts.zeros(2, device=device).__dlpack__(dl_device=dl_device, copy=copy)


def test_only_its_producer_copies_from_an_unknown_device():
    source = np.arange(3)

    class OnMetal:
        def __dlpack_device__(self):
            return 8, 0

        def __dlpack__(self, *, max_version=None, dl_device=None, copy=None):
            if dl_device != (1, 0) or copy is False:
                raise BufferError("it is on Metal")
            return source.__dlpack__(max_version=max_version, copy=True)

    assert ts.from_dlpack(OnMetal(), device="cpu", copy=True).tolist() == [0, 1, 2]
    assert ts.compare(OnMetal(), source)
    with pytest.raises(BufferError, match="Metal"):
        ts.from_dlpack(OnMetal())


def test_a_missing_gpu_is_the_producers_fault_and_a_bad_stream_is_not():
    producer = Producer()
    producer.__dlpack_device__ = lambda: (2, 999)
    with pytest.raises(BufferError, match="cannot share its memory"):
        ts.from_dlpack(producer)
    with pytest.raises(TypeError, match="stream must be"):
        ts.from_dlpack(producer, stream="default")


@pytest.mark.parametrize("max_version", [None, (0, 8), (1, 0), (1, 99), (2, 0)])
def test_a_capsule_is_named_for_its_version_and_its_use(max_version):
    name = "dltensor" if max_version is None or max_version[0] == 0 else "dltensor_versioned"
    capsule = ts.zeros(2).__dlpack__(max_version=max_version)
    assert f'"{name}"' in repr(capsule)
    ts.from_dlpack(capsule)
    assert f'"used_{name}"' in repr(capsule)


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_a_capsules_destructor_keeps_the_exception_in_flight(max_version):
    lender = Lender()
    with pytest.raises(ZeroDivisionError):
        _ = lender.wrap().__dlpack__(max_version=max_version), 1 / 0
    assert lender.freed == [lender.ptr]


@pytest.mark.parametrize("versioned", [False, True])
def test_an_export_that_runs_out_of_memory_lets_go(versioned):
    hooks, lender = needs("_testcapi"), Lender()
    for failing in itertools.count():
        t, capsule = lender.wrap(), None
        hooks.set_nomemory(failing, failing + 1)
        try:
            capsule = to_capsule(t, versioned, (1, 0))
        except MemoryError:
            pass
        finally:
            hooks.remove_mem_hooks()
        succeeded = capsule is not None
        del t, capsule
        assert len(lender.freed) == failing + 1
        if succeeded:
            break
    assert failing > 0


def test_a_legacy_capsule_cannot_be_read_only():
    with pytest.raises(BufferError, match="read-only"):
        ts.zeros(2).as_readonly().__dlpack__()


def test_the_c_table_exports_builds_and_borrows(device):
    lender = Lender(device)
    t, managed, built, borrowed = lender.wrap(), c.POINTER(Versioned)(), c.py_object(), DLTensor()
    assert TABLE.borrow(t, c.byref(borrowed)) == TABLE.export(t, c.byref(managed)) == 0
    assert (borrowed.data, borrowed.shape[0], borrowed.strides[0]) == (t.ptr, 4, 1)
    del t
    assert TABLE.build(managed, c.byref(built)) == 0
    again = built.value
    c.pythonapi.Py_DecRef(built)
    assert (type(again), again.tolist(), lender.freed_by_now()) == (ts.Tensor, [0, 1, 2, 3], [])
    del again
    assert lender.freed_by_now() == [lender.ptr]


def test_the_c_table_allocates_and_reports_errors():
    errors, managed = [], c.POINTER(Versioned)()
    report = SetError(lambda context, kind, text: errors.append(kind))
    like = DLTensor(device_type=1, ndim=2, code=4, bits=16, lanes=1, shape=int64s(2, 3))
    assert TABLE.allocate(c.byref(like), c.byref(managed), None, report) == 0
    assert (managed[0].tensor.code, managed[0].tensor.strides[:2]) == (4, [3, 1])
    managed[0].deleter(managed)
    like.lanes = 3
    assert TABLE.allocate(c.byref(like), c.byref(managed), None, report) == -1
    assert not managed
    like.lanes, like.shape = 1, int64s(2**30, 2**30)
    assert TABLE.allocate(c.byref(like), c.byref(managed), None, report) == -1
    assert errors == [b"ValueError", b"MemoryError"]
    for device_type in (1, 10):
        stream = c.c_void_p(7)
        assert (TABLE.current_stream(device_type, 0, c.byref(stream)), stream.value) == (0, None)
    with pytest.raises(BufferError, match="negative"):
        TABLE.export(ts.zeros(2)[::-1], c.byref(managed))
    with pytest.raises(TypeError):
        TABLE.export("no tensor", c.byref(managed))


def test_an_interrupted_allocation_is_not_reported_as_a_success():
    def interrupt(storage):
        raise KeyboardInterrupt

    errors, managed = [], c.POINTER(Versioned)()
    report = SetError(lambda context, kind, text: errors.append(kind))
    like = DLTensor(device_type=1, ndim=1, bits=8, lanes=1, shape=int64s(2))
    observers.append(interrupt)
    try:
        assert TABLE.allocate(c.byref(like), c.byref(managed), None, report) == -1
    finally:
        observers.remove(interrupt)
    assert errors == [b"KeyboardInterrupt"]


@pytest.mark.parametrize("fault", [{"major": 2}, {"lanes": 4}, {"device_type": 10}])
def test_a_refused_build_leaves_the_deleter_to_its_caller(fault):
    producer = Producer(**fault)
    with pytest.raises(BufferError):
        TABLE.build(c.addressof(producer.managed), c.byref(c.py_object()))
    gc.collect()
    assert producer.deletions == []


@pytest.mark.heavy
def test_a_tvm_function_may_return_what_tenspan_cannot_hold():
    tvm_ffi, torch = needs("tvm_ffi"), needs("torch")
    halves = torch.zeros(2, 2, dtype=torch.float16).view(torch.complex32)
    function = tvm_ffi.convert(lambda tensor: tvm_ffi.from_dlpack(halves))
    for _ in range(50):  # a double free need not crash at once
        assert function(ts.zeros(1)).data_ptr() == halves.data_ptr()


@pytest.mark.heavy
def test_another_librarys_c_table_meets_ours():
    t = ts.asarray([1, 2, 3])
    assert ts.asarray(needs("tvm_ffi").from_dlpack(t)).ptr == t.ptr


def test_a_copy_from_a_c_table_is_taken_only_when_asked_for():
    producer = Producer(flags=2)

    def export(_, out):
        c.c_void_p.from_address(out).value = c.addressof(producer.managed)
        return 0

    table = Table(major=1, export=dict(Table._fields_)["export"](export))

    class Copier:
        __dlpack_c_exchange_api__ = new_capsule(c.addressof(table), TABLE_NAME, None)

    with pytest.raises(BufferError, match="gives a copy"):
        ts.asarray(Copier())
    assert ts.asarray(Copier(), copy=True).tolist() == [[1, 2, 3], [4, 5, 6]]
    assert len(producer.deletions) == 2
