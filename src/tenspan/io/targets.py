"""What `read` and `read_into` are asked for, checked before anything is written."""

from collections.abc import Callable, Mapping

from tenspan._core.handle import Handle
from tenspan.interop.intake import asarray
from tenspan.io.entry import Entry, about
from tenspan.io.opened import quoted
from tenspan.io.pipeline import Job
from tenspan.io.slices import Slice, sliced


def destination(name: str, given: object) -> Handle:
    """A private view of the caller's own memory."""
    try:
        t: Handle = asarray(given, copy=False)._snapshot()
    except (BufferError, TypeError, ValueError) as error:
        cause = str(error).partition(";")[0]  # The rest advises a copy, which would be lost.
        words = f"its destination must be an array that tenspan can write in place ({cause})"
        raise type(error)(about(name, words)) from error
    if t.readonly:
        raise ValueError(about(name, "its destination is read-only"))
    return t


def job(name: str, source: Slice, target: Handle) -> Job:
    if source.view.shape != target.shape:
        part = "it" if source.view.shape == source.entry.shape else "the slice"
        cause = f"{part} has the shape {source.view.shape}, and its destination {target.shape}"
        raise ValueError(about(name, cause))
    return Job(source, target)


def jobs(
    targets: Mapping[str, object], entries: Mapping[str, Callable[[], Entry]], path: object
) -> list[Job]:
    found, absent = [], {}
    for name, target in targets.items():
        index, given = target if isinstance(target, tuple) and len(target) == 2 else ((), target)
        t = destination(name, given)
        if name in entries:
            found.append(job(name, sliced(entries[name](), index), t))
        else:
            absent[name] = t
    # A checkpoint holds tied weights once, and a `state_dict` under each of their names.
    filled = {_memory(each.destination) for each in found if absent}
    if missing := [name for name, t in absent.items() if _memory(t) not in filled]:
        more = f" and {len(missing) - 1} more of the names" * (len(missing) > 1)
        raise KeyError(f"{path} lacks {quoted(missing[0])}{more}; nothing was read")
    return found


def _memory(t: Handle) -> object:
    return t.ptr, t.shape, t.strides, t.dtype
