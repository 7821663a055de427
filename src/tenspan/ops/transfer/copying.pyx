"""Copies that need a stop on the way: pageable memory to and from a GPU, and GPU to GPU.

Each processor gathers or scatters its own side, straight to or from the stage.
"""

from tenspan._core.dtype cimport DType
from tenspan._core.handle cimport Handle
from tenspan._core.stream cimport StreamRef
from tenspan._core.stream_choice cimport as_stream
from tenspan.ops.cpu.stage_copy cimport drain, fill
from tenspan.ops.direct cimport copy_on_gpu, is_whole_bytes
from tenspan.ops.transfer.staging cimport lone_stage

from collections import deque

from tenspan._core.allocate import empty
from tenspan._core.ordering import Queued, stream_for
from tenspan.cuda.devices import primary_context
from tenspan.cuda.extra import call
from tenspan.ops.transfer import staging
from tenspan.ops.pieces import pieces

# So few that nothing is worth planning, and a kernel would cost more than the CPU's cast.
FEW_ELEMENTS = 1 << 16


def upload(Handle dst not None, Handle src not None, bint saturate, StreamRef stream not None):
    if dst.count <= FEW_ELEMENTS:
        stage = lone_stage(dst, dst.element, stream)
        fill(stage, src, saturate, True)
        copy_on_gpu(dst, stage, False, stream)
        return
    dtype = carried(dst, src)
    gpu_casts = dtype is not dst.dtype
    bytes_left, ring = dst.size * dtype.bits // 8, None
    if bytes_left < staging.PIECE_BYTES:
        parts = [(dst, lone_stage(dst, dtype, stream), src)]
    else:
        ring = staging.UploadRing(bytes_left, stream)
        parts = _in_pieces(dst, src, dtype, ring)
    for on_gpu, stage, on_host in parts:
        uncached = ring is None or ring.ends_soon(bytes_left)
        fill(stage, on_host, saturate and not gpu_casts, uncached)
        copy_on_gpu(on_gpu, stage, saturate and gpu_casts, stream)
        bytes_left -= stage.nbytes


def download(Handle dst not None, Handle src not None, bint saturate, StreamRef stream not None):
    if src.count <= FEW_ELEMENTS:
        stage = lone_stage(src, src.element, stream)
        copy_on_gpu(stage, src, False, stream)
        drain(dst, stage, saturate)
        return
    dtype = carried(src, dst)
    gpu_casts = dtype is not src.dtype
    ring = staging.DownloadRing(src.size * dtype.bits // 8, stream)
    in_flight = deque()
    for on_gpu, stage, on_host in _in_pieces(src, dst, dtype, ring):
        copy_on_gpu(stage, on_gpu, saturate and gpu_casts, stream)
        in_flight.append((on_host, stage))
        if len(in_flight) == staging.RING_LENGTH:
            on_host, stage = in_flight.popleft()
            drain(on_host, stage, saturate and not gpu_casts)
    for on_host, stage in in_flight:
        drain(on_host, stage, saturate and not gpu_casts)


cdef DType carried(Handle on_gpu, Handle on_host):
    """PCIe carries the narrower dtype. Either processor casts to the same bits."""
    return on_host.dtype if 8 <= on_host.dtype.bits < on_gpu.dtype.bits else on_gpu.dtype


def _in_pieces(on_gpu, on_host, dtype, ring):
    """The same piece of both, with a stage between them."""
    for _, key in pieces(on_gpu.shape, ring.piece_bytes * 8 // dtype.bits):
        piece = on_gpu._select(key)
        yield piece, ring.next(piece.shape, dtype), on_host._select(key)


def between_gpus(dst, src, saturate, spec):
    """A peer copy of whole bytes, gathered before and scattered after as needed.

    Kernels cannot count on reaching another GPU's memory, but the driver's copy always can.
    """
    stream = stream_for(None, dst, src) if spec is None else as_stream(spec)
    sent = src
    if not is_whole_bytes(src):
        sent = empty(src.shape, src.dtype, device=src.device)
        copy_on_gpu(sent, src, False, on_gpu_of(src, stream))
    as_is = dst.dtype is src.dtype and not saturate and is_whole_bytes(dst)
    received = dst if as_is else empty(src.shape, src.dtype, device=dst.device)
    with Queued(stream, reads=(sent,), writes=(received,)):
        call(
            "cuMemcpyPeerAsync",
            received.ptr,
            primary_context(dst.device.index),
            sent.ptr,
            primary_context(src.device.index),
            sent.nbytes,
            stream.handle,
        )
    if not as_is:
        copy_on_gpu(dst, received, saturate, on_gpu_of(dst, stream))


def on_gpu_of(t, stream):
    return stream if stream.device == t.device else stream_for(None, t)
