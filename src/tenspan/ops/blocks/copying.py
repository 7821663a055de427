"""Choosing how each layer's blocks travel."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

import numpy as np

from tenspan._core.event import CudaEvent, record_event
from tenspan._core.handle import Handle
from tenspan._core.ordering import Queued, host_access, stream_for
from tenspan._core.stream import StreamRef, refuse_capture
from tenspan.cuda.stream import Event
from tenspan.ops.blocks import gpu_plan
from tenspan.ops.blocks.indices import block_starts
from tenspan.ops.blocks.layers import Indices, Layer, Walk, checked_indices, pair_up, walk_of
from tenspan.ops.blocks.overlap import require_apart
from tenspan.ops.copy import copy_into
from tenspan.ops.cpu import blocks as cpu
from tenspan.ops.placement import runs_on_gpu
from tenspan.ops.transfer import copying as transfer
from tenspan.ops.transfer import staging


def copy_blocks(
    dst: Sequence[Handle],
    src: Sequence[Handle],
    dst_index: object,
    src_index: object,
    axis: int,
    spec: object,
    ordered: bool,
) -> Event:
    layers = pair_up(dst, src, axis)
    to = checked_indices(dst_index, min((len(t) for t, _ in layers), default=2**63), "dst_index")
    origin = checked_indices(
        src_index, min((len(t) for _, t in layers), default=2**63), "src_index"
    )
    if len(to) != len(origin):
        raise ValueError(
            f"dst_index has {len(to)} entries but src_index has {len(origin)}; pass as many of each"
        )
    layers = [layer for layer in layers if layer.dst.size and len(to)]
    require_apart(layers, to, origin)

    # Layers that are alike go together. Finding the streams can fail, so it comes before any write.
    alike: defaultdict[object, list[Layer]] = defaultdict(list)
    for layer in layers:
        alike[walk_of(layer), layer.dst.device, layer.src.device].append(layer)
    tensors = list(itertools.chain.from_iterable(layers))
    groups = []
    for group in alike.values():  # a comprehension's closure would keep `tensors` in a traceback
        groups.append((group, _stream_of(group[0], tensors, spec)))
    events = [_copy(group, to, origin, stream, ordered) for group, stream in groups]
    return Event._at(_after_all([event for event in events if event is not None]))


def _stream_of(layer: Layer, tensors: list[Handle], spec: object) -> StreamRef | None:
    """The frameworks of all the `tensors` choose it, so that layers on one GPU share a stream."""
    if not runs_on_gpu(*layer):
        return None
    stream = stream_for(spec, *layer, *tensors)
    if _needs_a_stop(layer):
        work = f"a copy of blocks from {layer.src.device} to {layer.dst.device}"
        refuse_capture(stream, work, "use a pinned tensor")
    return stream


def _needs_a_stop(layer: Layer) -> bool:
    """Whether one side is pageable memory, or they are on two GPUs."""
    dst, src = layer.dst.device, layer.src.device
    return "cpu" in (dst.kind, src.kind) or (dst.kind == src.kind and dst != src)


def _copy(
    group: list[Layer], to: Indices, origin: Indices, stream: StreamRef | None, ordered: bool
) -> CudaEvent | None:
    walk = walk_of(group[0])
    if walk is None:
        for dst, src in group:
            for one, other in zip(to.tolist(), origin.tolist(), strict=True):
                copy_into(dst._select(one), src._select(other), stream=stream)
    elif stream is None:
        _on_cpu(group, walk, to, origin)
    elif _needs_a_stop(group[0]):
        _through_pinned(group, to, origin, stream)
    else:
        return _on_gpu(group, walk, to, origin, stream, ordered)
    return None if stream is None else record_event(stream)


def _on_cpu(group: list[Layer], walk: Walk, to: Indices, origin: Indices) -> None:
    for dst, src in group:
        host_access(src)
        host_access(dst, write=True)
    axes = np.array(walk.axes or [(1, 0, 0)], np.int64)
    bound_for_pcie = group[0].dst.device.kind == "pinned"  # see staging.pyx
    cpu.copy_blocks(block_starts(group, walk, to, origin), axes, walk.run, bound_for_pcie)


def _on_gpu(
    group: list[Layer], walk: Walk, to: Indices, origin: Indices, stream: StreamRef, ordered: bool
) -> CudaEvent:
    starts = block_starts(group, walk, to, origin)
    plan = gpu_plan.plan(starts, group, walk, stream)
    reads = [*plan.reads, *(src for _, src in group)]
    with Queued(stream, reads, [dst for dst, _ in group], ordered) as queued:
        plan.run(stream)
    return queued.event


def _through_pinned(group: list[Layer], to: Indices, origin: Indices, stream: StreamRef) -> None:
    """Gathers into one piece of a ring while another is scattered."""

    def hop(step: Layer, step_to: Indices, step_origin: Indices) -> None:
        far = step.src if step.src.device.kind != "pinned" else step.dst
        queue = stream if far.device.kind != "cuda" else transfer.on_gpu_of(far, stream)
        _copy([step], step_to, step_origin, queue if runs_on_gpu(far) else None, ordered=True)

    # The CPU drains a piece only after the next ones are queued, so that PCIe stays busy.
    lag = staging.RING_LENGTH - 1 if _is_download(group) else 0
    gathered: deque[tuple[Layer, Indices, Indices]] = deque()
    for layer, stage, part in _stages(group, len(to), stream):
        slots = np.arange(len(to[part]))
        hop(Layer(stage, layer.src), slots, origin[part])
        gathered.append((Layer(layer.dst, stage), to[part], slots))
        if len(gathered) > lag:
            hop(*gathered.popleft())
    for step in gathered:
        hop(*step)


def _is_download(group: list[Layer]) -> bool:
    return group[0].dst.device.kind == "cpu"


def _stages(
    group: list[Layer], count: int, stream: StreamRef
) -> Iterator[tuple[Layer, Handle, slice]]:
    """Each part of each layer's indices, with the ring's next piece in that layer's shape."""
    block_bytes = group[0].dst[:1].nbytes
    make_ring = staging.DownloadRing if _is_download(group) else staging.Ring
    ring = make_ring(len(group) * count * block_bytes, stream, least=block_bytes)
    most = min(ring.piece_bytes // block_bytes, count)
    for layer, first in itertools.product(group, range(0, count, most)):
        stage = ring.next((most, *layer.dst.shape[1:]), layer.dst.dtype)
        yield layer, stage, slice(first, first + most)


def _after_all(events: list[CudaEvent]) -> CudaEvent | None:
    """Layers on several GPUs use a stream of each, and one event has to cover them."""
    if len({event.stream.device for event in events}) <= 1:
        return events[-1] if events else None
    for event in events:
        event.delay(events[-1].stream)
    return record_event(events[-1].stream)
