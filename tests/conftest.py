import gc

import pytest
from hypothesis import HealthCheck, settings

import tenspan as ts
from tenspan.ops.cpu import kernels

pytest_plugins = ["tests.support.without_torch"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("seeded"), derandomize=False, max_examples=3000, print_blob=True
)
settings.load_profile("seeded")


def on_gpu(name):
    return pytest.param(name, marks=pytest.mark.gpu)


def pytest_collection_finish():
    """Many tests collect garbage, which is slow if it walks all the tests and libraries."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and ts.device_count() == 0:
        pytest.skip("no NVIDIA GPU on this machine")


@pytest.fixture(params=["cpu", on_gpu("pinned"), on_gpu("cuda"), on_gpu("managed")])
def device(request):
    """Each kind of memory."""
    return request.param


@pytest.fixture(params=[*kernels.simd_targets(), on_gpu("cuda")])
def backend(request):
    """The device on which each set of kernels runs: every SIMD target of this CPU, and CUDA."""
    if request.param == "cuda":
        yield "cuda"
        return
    chosen = kernels.simd_target()
    kernels.use_simd_target(request.param)
    yield "cpu"
    kernels.use_simd_target(chosen)


@pytest.fixture
def restored_limit():
    before = ts.get_num_threads()
    yield
    ts.set_num_threads(before)


@pytest.fixture
def no_gc():
    """Only reference counts free objects, so a test sees exactly when memory goes."""
    gc.disable()
    yield
    gc.enable()
