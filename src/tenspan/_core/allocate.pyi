from collections.abc import Callable
from typing import Any

from tenspan._core.device import Device
from tenspan._core.dtype import DType
from tenspan._core.handle import Handle
from tenspan._core.pool import BlockPool
from tenspan._core.retire import Resource
from tenspan._core.storage import Storage
from tenspan.tensor import Tensor

observers: list[Callable[[Storage], None]]

def use_pool_class(cls: Callable[[Device], BlockPool]) -> None: ...
def default_pool(device: Device) -> Any: ...
def empty(
    shape: object,
    dtype: object = ...,
    *,
    device: object = "cpu",
    capacity: int | None = None,
    max_size: int | None = None,
    pool: BlockPool | None = None,
    shared: bool = False,
    stream: object = None,
) -> Tensor: ...
def empty_with_headroom(
    shape: object, element: DType, pool: BlockPool, headroom: int
) -> Handle: ...
def over_resource(
    resource: Resource, device: Device, address: int, shape: object, element: DType, capacity: int
) -> Handle: ...
