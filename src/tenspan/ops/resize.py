"""Changing a tensor's number of elements in place."""

from tenspan._core.allocate import empty_with_headroom
from tenspan._core.errors import CapacityError
from tenspan._core.geometry import measure_shape
from tenspan._core.handle import Handle
from tenspan._core.pool import BlockPool
from tenspan._core.retire import collect
from tenspan.ops.copy import copy_into


def resize(t: Handle, shape: object, stream: object = None) -> None:
    shape, size, nbytes = measure_shape(shape, t.dtype.bits)
    if t._set_shape(shape):
        return
    origin = t._origin
    if origin is None:
        raise CapacityError(
            f"cannot grow to {size} elements: this is a view or borrowed memory, with room for "
            f"{t.capacity}; resize a copy(), or give from_blob a larger capacity"
        )
    if not isinstance(origin, BlockPool) and origin.grows_in_place:
        origin.grow(t, shape, size)
        return
    require_sole_user(t, size)
    if not isinstance(origin, BlockPool):
        _move(t, origin.allocate(shape, size), stream)
    elif not _extend_block(t, shape, nbytes):
        # Room to spare keeps growth by small steps linear in time.
        headroom = max(t.nbytes * 3 // 2 - nbytes, 0)
        _move(t, empty_with_headroom(shape, t.dtype, origin, headroom), stream)


def _move(t: Handle, larger: Handle, stream: object) -> None:
    """Makes `t` what `larger` is, with its own elements first."""
    carry_over(t, larger, stream)
    while not t._adopt(larger, if_sole_user=True):
        require_sole_user(t, larger.size)


def require_sole_user(t: Handle, size: int) -> None:
    if not t._is_sole_user:
        collect(...)  # a dropped import of an export holds it until its GPU work has finished
    if not t._is_sole_user:
        raise BufferError(
            f"cannot grow to {size} elements, past the capacity of {t.capacity}: that moves the "
            "memory, which a view or export still uses; drop those, or allocate with max_size"
        )


def carry_over(t: Handle, larger: Handle, stream: object) -> None:
    """Copies `t`'s elements to the start of the tensor that will replace it."""
    _copy_flat(t.flatten(), larger.flatten(), stream)
    require_sole_user(t, larger.size)  # another thread may have made a view meanwhile


def _copy_flat(old: Handle, new: Handle, stream: object) -> None:
    copy_into(new[: old.size], old[: new.size], stream=stream)


def _extend_block(t: Handle, shape: tuple[int, ...], nbytes: int) -> bool:
    storage = t._storage
    block = storage.resource
    return block is not None and block.extend(nbytes) and t._set_shape(shape, storage)
