"""Moving the channel axis."""

from tenspan._core.handle import LAYOUTS, Handle
from tenspan.ops.copy import converted


def to_layout(t: Handle, layout: str, stream: object = None) -> Handle:
    fitting = [known for known in LAYOUTS if len(known) == t.ndim]
    if layout not in fitting:
        raise ValueError(
            f"layout {layout!r} does not fit shape {t.shape}: "
            "rank 4 takes NCHW or NHWC, and rank 5 takes NCDHW or NDHWC"
        )
    # A label of the other rank, such as the default, still says where the channels are.
    current = next(known for known in fitting if known.endswith("C") == t.layout.endswith("C"))
    result = converted(t.permute([current.index(axis) for axis in layout]), stream=stream)
    result._set_layout(layout)
    return result
