"""Drivers that lack a feature. Each program runs as if the driver had denied having it."""

import pickle

import pytest

import tenspan as ts
from tests.support.common import needs, run_python

pytestmark = [pytest.mark.gpu, pytest.mark.exclusive]


def run_without(attribute, code, **environment):
    preamble = f"""
        import pytest
        from cuda.bindings import driver
        import tenspan as ts
        from tenspan._core.driver import known_attributes
        known_attributes[0, int(driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_{attribute})] = 0
    """
    return run_python(preamble.rstrip(" ") + code, **environment)


def test_memory_is_allocated_without_the_drivers_pools():
    code = """
        import numpy as np, torch
        driver.cuMemPoolCreate = None
        values = np.arange(1 << 20, dtype="float32")
        t = ts.asarray(values, device="cuda")
        assert ts.compare(t.astype("float64").to("cpu"), values) and ts.compare(t.copy(), values)
        assert t.ptr % 256 == 0
        in_pool = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE
        status, pool = driver.cuPointerGetAttribute(in_pool, t.ptr)
        assert int(status) != 0 or int(pool) == 0

        # Neither a drop nor a reuse waits for a busy stream, or invalidates a capture.
        dropped = ts.empty(1 << 24, device="cuda")
        address = dropped.ptr
        torch.cuda._sleep(1)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(400_000_000)
            busy = torch.cuda.current_stream().record_event()
        del dropped
        assert ts.empty(1 << 24, device="cuda").ptr == address and not busy.query()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            t.copy_from(ts.full(1 << 20, 3, "int64", device="cuda"))
        graph.replay()
        assert t[-1].item() == 3

        own = ts.Pool("cuda", limit=1 << 20)
        held = ts.empty(1 << 20, "uint8", pool=own)
        with pytest.raises(ts.OutOfMemoryError):
            ts.empty(1, pool=own)
        with pytest.raises(ts.OutOfMemoryError):
            ts.empty(1 << 42, device="cuda")
        address = held.ptr
        del held
        own.trim()
        print(own.stats().reserved, ts.device_of(address))
    """
    assert run_without("MEMORY_POOLS_SUPPORTED", code) == "0 cpu"


def test_the_host_never_touches_managed_memory_without_concurrent_access():
    needs("cupy")
    code = """
        import cupy, os, pickle
        for make in (lambda: ts.empty(4, device="managed"), lambda: ts.Pool("managed")):
            with pytest.raises(ts.DeviceError, match="use device='pinned'"):
                make()
        array = cupy.ndarray(4, "float32", cupy.cuda.malloc_managed(16))
        routes = array, array.__dlpack__(), ts.from_blob(array.data.ptr, 4, "float32")
        for t in map(ts.asarray, routes):
            assert t.device == "cuda:0" and t.fill(2).tolist() == [2] * 4
            with pytest.raises(BufferError, match="copy=True"):
                t.to_numpy()
        stored = pickle.loads(bytes.fromhex(os.environ["PICKLED"]))
        print(stored.device, stored.tolist())
    """
    pickled = pickle.dumps(ts.full(2, 5, device="managed")).hex()
    assert run_without("CONCURRENT_MANAGED_ACCESS", code, PICKLED=pickled) == "pinned [5.0, 5.0]"


def test_growth_in_place_names_what_the_driver_lacks():
    code = """
        with pytest.raises(ts.DeviceError, match="use capacity"):
            ts.empty(4, device="cuda", max_size=1 << 20)
        print(ts.empty(4, device="cuda", capacity=8).capacity)
    """
    assert run_without("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED", code) == "8"
