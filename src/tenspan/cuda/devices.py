"""Facts about each GPU."""

import functools
from typing import Any, NamedTuple

from tenspan._core.driver import device_attribute, on_gpu, require_gpu
from tenspan.cuda.extra import bindings, call


class Properties(NamedTuple):
    name: str
    arch: str  # "90" for compute capability 9.0
    multiprocessors: int
    memory: int


def attribute(index: int, name: str) -> int:
    """The GPU's `CU_DEVICE_ATTRIBUTE_<name>`."""
    require_gpu(index)
    code = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return device_attribute(index, int(code))


@functools.cache
def properties(index: int) -> Properties:
    major, minor = (attribute(index, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return Properties(
        name=call("cuDeviceGetName", 256, index).split(b"\0")[0].decode(),
        arch=f"{major}{minor}",
        multiprocessors=attribute(index, "MULTIPROCESSOR_COUNT"),
        memory=call("cuDeviceTotalMem", index),
    )


def free_memory(index: int) -> int:
    with on_gpu(index):
        return int(call("cuMemGetInfo"))


@functools.cache
def primary_context(index: int) -> Any:
    with on_gpu(index):
        return call("cuCtxGetCurrent")


def location(index: int) -> Any:
    """The GPU as the driver's memory calls name it."""
    driver = bindings()
    place = driver.CUmemLocation()
    place.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    place.id = index
    return place
