from collections.abc import Callable
from typing import Any

from tenspan.tensor import Tensor

def from_blob(
    ptr: object,
    shape: object,
    dtype: object,
    *,
    strides: object = None,
    byte_strides: object = None,
    device: object = None,
    layout: str = "NCHW",
    capacity: int | None = None,
    owner: object = None,
    deleter: Callable[[Any], object] | None = None,
    readonly: bool = False,
    stream: object = None,
) -> Tensor: ...
