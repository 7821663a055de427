"""Which processor works on a set of tensors."""

from tenspan._core.handle import Handle


def runs_on_gpu(*tensors: Handle) -> bool:
    """The GPU takes its own memory, and managed memory unless pageable memory is involved."""
    kinds = [t.device.kind for t in tensors]
    return "cuda" in kinds or ("managed" in kinds and "cpu" not in kinds)
