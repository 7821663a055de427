from tenspan.tensor import Tensor

def asarray(
    obj: object,
    dtype: object = None,
    *,
    device: object = None,
    copy: bool | None = None,
    stream: object = None,
) -> Tensor: ...
def from_dlpack(
    x: object, /, *, device: object = None, copy: bool | None = None, stream: object = None
) -> Tensor: ...
def lasts_without_import(obj: object) -> bool: ...
def operand(obj: object, stream: object = None, target: object = None) -> Tensor: ...
