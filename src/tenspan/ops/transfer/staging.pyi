from collections.abc import Sequence

from tenspan._core.dtype import DType
from tenspan._core.handle import Handle
from tenspan._core.stream import StreamRef
from tenspan.memory.pools import Pool

PIECE_BYTES: int
RING_LENGTH: int
BACKLOG_BYTES: int

def pool() -> Pool: ...
def lone_stage(like: Handle, dtype: DType, stream: StreamRef) -> Handle: ...

class Ring:
    piece_bytes: int
    buffer_bytes: int
    def __init__(self, nbytes: int, stream: StreamRef, least: int = 0) -> None: ...
    def next(self, shape: Sequence[int], dtype: DType) -> Handle: ...

class UploadRing(Ring):
    def __init__(self, nbytes: int, stream: StreamRef) -> None: ...
    def ends_soon(self, bytes_left: int) -> bool: ...

class DownloadRing(Ring): ...
