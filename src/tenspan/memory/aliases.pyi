from collections.abc import Sequence

from tenspan._core.device import Device
from tenspan._core.dtype import DType
from tenspan._core.handle import Handle
from tenspan._core.retire import Resource
from tenspan._core.storage import Storage

def allow_writes(address: int, size: int) -> None: ...
def storage_over(resource: Resource | None, device: Device) -> Storage: ...
def view_in(
    storage: Storage,
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    element: DType,
    readonly: bool,
) -> Handle: ...
def relabel(t: Handle, device: Device, resource: Resource | None) -> Handle: ...
