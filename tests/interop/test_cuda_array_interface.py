"""The CUDA Array Interface, clause by clause."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch

import tenspan as ts
from tenspan.interop.cuda_array import from_interface

EMPTY = {"version": 3, "shape": (0, 3), "typestr": "<f4", "data": (0, False)}


def producer(interface, **attributes):
    return SimpleNamespace(__cuda_array_interface__=interface, **attributes)


@pytest.mark.parametrize("entry", ["shape", "typestr", "data"])
def test_a_missing_entry_is_named(entry):
    with pytest.raises(BufferError, match=f"lacks the entry '{entry}'"):
        ts.asarray(producer({key: EMPTY[key] for key in EMPTY if key != entry}))


@pytest.mark.parametrize(
    ("changes", "dtype", "cause"),
    [
        ({"typestr": "<V1"}, np.dtype(ml_dtypes.int4), "names no dtype"),  # a byte an element
        ({"typestr": "<V1"}, np.dtype(ml_dtypes.bfloat16), "names no dtype"),
        ({"typestr": "|V2"}, np.dtype("u1,u1"), "names no dtype"),
        ({"typestr": "<V2"}, None, "names no dtype"),
        ({"typestr": "<M8"}, None, "names no dtype"),
        ({"typestr": ">f4"}, None, "swapped; pass copy=True"),
        ({"shape": (2,), "strides": (5,)}, None, "whole 4-byte elements; pass copy=True"),
        ({"shape": (2,)}, None, "null"),
        ({"mask": producer(EMPTY)}, None, "mask"),
    ],
)
def test_what_a_tensor_cannot_describe_is_refused(changes, dtype, cause):
    with pytest.raises(BufferError, match=cause):
        ts.asarray(producer(EMPTY | changes, dtype=dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("changes", [{}, {"version": 1, "data": (0x1000, False)}])
def test_an_empty_array_is_on_the_gpu_whatever_its_address(changes):
    t = ts.asarray(producer(EMPTY | changes))
    assert (t.device.kind, t.shape) == ("cuda", (0, 3))


@pytest.mark.gpu
def test_an_address_that_the_driver_does_not_know_is_refused():
    host = np.zeros(3, "float32")
    with pytest.raises(ts.DeviceError, match="does not know"):
        ts.asarray(producer(EMPTY | {"shape": (3,), "data": (host.ctypes.data, False)}))


@pytest.mark.gpu
def test_a_graphs_own_allocation_comes_in_through_the_interface():
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x = torch.ones(3, device="cuda")
        t = ts.asarray(producer(x.__cuda_array_interface__))
    assert (t.ptr, t.device.kind) == (x.data_ptr(), "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("record", [">f4", ">c8", "<i2,u1", ">c16,u1"])
def test_a_copy_takes_swapped_bytes_and_fractional_strides(record):
    records = np.zeros((2, 3), record)
    array = records["f0"] if records.dtype.names else records
    array[...] = np.arange(6).reshape(2, 3) * (3 + 2j if array.dtype.kind == "c" else 300)
    raw = ts.asarray(np.frombuffer(records, "uint8"), device="cuda")
    interface = array.__array_interface__ | {"data": raw.__cuda_array_interface__["data"]}
    assert from_interface(raw, interface, may_copy=True).tolist() == array.tolist()


@pytest.mark.gpu
def test_an_export_has_the_entries_of_numpys_interface():
    array = np.zeros((4, 6), "int16")
    t = ts.asarray(array, device="cuda")
    for key in (np.s_[:], np.s_[1:, ::2], np.s_[::-1], np.s_[1, 2, ...], np.s_[:0]):
        ours, numpys = t[key].__cuda_array_interface__, array[key].__array_interface__
        for entry in ("version", "shape", "typestr", "strides"):
            assert ours[entry] == numpys[entry]
        offset = numpys["data"][0] - array.ctypes.data
        assert ours["data"] == (t.ptr + offset if array[key].size else 0, False)
        assert ours["stream"] is None
    assert ts.asarray(producer(t.as_readonly().__cuda_array_interface__)).readonly
