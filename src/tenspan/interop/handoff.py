"""What hand-offs to every framework have in common."""

from tenspan._core.handle import Handle
from tenspan._core.ordering import export_to_stream, stream_for
from tenspan.ops.copy import converted


def prepare(t: Handle, copy: bool, stream: object, device: object = None) -> Handle:
    """What to hand over: a view, or a copy on `device`. `stream`, if given, waits for it."""
    t = t._snapshot()
    if copy:
        t = converted(t, device, stream=stream)
    if stream is not None and t.device.kind != "cpu":
        export_to_stream(t, stream_for(stream, t))
    return t


def writable_obstacle(t: Handle, readonly_ok: bool) -> str | None:
    if t.readonly and not readonly_ok:
        return (
            "it could write to this read-only tensor "
            "(readonly_ok=True accepts that; copy=True gives a copy)"
        )
    return None


def refusal(framework: str, obstacle: str) -> BufferError:
    return BufferError(f"cannot share with {framework}: {obstacle}")
