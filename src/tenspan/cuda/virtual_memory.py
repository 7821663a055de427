"""Describing GPU memory to the driver's virtual memory calls."""

from typing import Any

from tenspan._core.driver import on_gpu
from tenspan._core.errors import DeviceError
from tenspan.cuda.devices import attribute, location
from tenspan.cuda.extra import bindings, call


def memory_kind(gpu: int) -> Any:
    """For `cuMemCreate`."""
    if not attribute(gpu, "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED"):
        raise DeviceError(
            f"cuda:{gpu} has no virtual memory management, which max_size and shared=True need; "
            "use capacity, or share memory from cudaMalloc"
        )
    driver = bindings()
    kind = driver.CUmemAllocationProp()
    kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    kind.location = location(gpu)
    return kind


def granule_of(kind: Any) -> int:
    """The bytes in which memory of this kind is mapped."""
    minimum = bindings().CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    with on_gpu(kind.location.id):
        return int(call("cuMemGetAllocationGranularity", kind, minimum))


def read_write_access(gpu: int) -> Any:
    """For `cuMemSetAccess`."""
    driver = bindings()
    access = driver.CUmemAccessDesc()
    access.location = location(gpu)
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return access
