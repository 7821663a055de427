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
def operand(obj: object, stream: object = None) -> Tensor: ...
