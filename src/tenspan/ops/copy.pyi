from tenspan._core.handle import Handle

CURRENT: object

def first_use(stream: object) -> object: ...
def require_writable(t: Handle) -> None: ...
def copy_into(dst: Handle, src: Handle, saturate: bool = False, stream: object = None) -> None: ...
def converted(
    src: Handle,
    device: object = None,
    dtype: object = None,
    saturate: bool = False,
    stream: object = None,
) -> Handle: ...
