"""Making and growing tensors with `shared=True`."""

from tenspan._core.dtype import DType
from tenspan._core.handle import Handle
from tenspan._core.pool import BlockPool
from tenspan.memory.sharing import segments
from tenspan.ops.resize import move, require_sole_user


class SharedOrigin:
    """How such a tensor gets its memory: at first, past its capacity, and after a `release`."""

    def __init__(self, pool: BlockPool, dtype: DType) -> None:
        self._pool, self._dtype = pool, dtype

    def allocate(self, shape: tuple[int, ...], capacity: int) -> Handle:
        return segments.allocate(self._pool, shape, self._dtype, capacity)

    def grow(self, t: Handle, shape: tuple[int, ...], size: int, stream: object) -> None:
        require_sole_user(t, size)
        move(t, self.allocate(shape, size), stream)
