"""Having torch or CuPy allocate from a pool."""

import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tenspan._core.allocate import empty
from tenspan._core.errors import DeviceError
from tenspan._core.guard import Guard
from tenspan._core.pool import BlockPool
from tenspan.memory.lent_segments import keep_forever


@contextlib.contextmanager
def to_cupy(pool: BlockPool) -> Iterator[None]:
    import cupy

    usual = cupy.cuda.get_allocator()

    def allocate(size: int) -> Any:
        if not size or cupy.cuda.get_device_id() != pool.device.index:
            return usual(size)
        t: Any = empty(size, "uint8", pool=pool, stream=cupy.cuda.get_current_stream())
        return t.to_cupy().data

    with cupy.cuda.using_allocator(allocate):
        yield


@dataclass
class _Loan:
    """One `lend` block. Its `cache` is one of torch's private pools, in front of ours."""

    pool: BlockPool
    gpu: int
    cache: tuple[int, int]
    # The caches for graphs, by the pool that the caller named for them.
    of_graphs: dict[object, tuple[int, int]] = field(default_factory=dict)
    held: list[tuple[int, int]] = field(default_factory=list)
    is_routed: bool = False
    is_capturing: bool = False

    def route(self, is_routed: bool) -> None:
        """Sends this thread's allocations to the cache, or stops doing so."""
        torch = sys.modules["torch"]
        if is_routed and not self.is_routed:
            torch._C._cuda_beginAllocateCurrentThreadToPool(self.gpu, self.cache)
        elif self.is_routed and not is_routed:
            torch._C._cuda_endAllocateToPool(self.gpu, self.cache)
            torch._C._cuda_releasePool(self.gpu, self.cache)
        self.is_routed = is_routed

    def new_cache(self) -> tuple[int, int]:
        torch = sys.modules["torch"]
        with torch.cuda.device(self.gpu):
            made = torch.cuda.MemPool(_allocator(self.pool._lender.functions))
        # Its destructor aborts the process during a capture, so the loan releases it by hand.
        keep_forever(made)
        self.held.append(made.id)
        _ours.add(made.id)
        return self.held[-1]


class _Thread(threading.local):
    loan: _Loan | None = None


_thread, _guard = _Thread(), Guard()
_ours: set[tuple[int, int]] = set()


@functools.cache
def _allocator(functions: tuple[int, int]) -> Any:
    torch = sys.modules["torch"]
    keep_forever(made := torch._C._cuda_customAllocator(*functions))
    return made


@contextlib.contextmanager
def to_torch(pool: BlockPool) -> Iterator[None]:
    import torch

    if not hasattr(torch._C, "_cuda_beginAllocateCurrentThreadToPool"):
        raise ValueError(f"lending needs torch 2.8 or later with CUDA, not {torch.__version__}")
    torch.cuda.init()
    if torch.cuda.is_current_stream_capturing() or (_thread.loan and _thread.loan.is_capturing):
        raise DeviceError("a graph has its memory already; enter lend() before the capture starts")
    with _guard.lock:
        _follow_streams_and_graphs()
    outer, loan = _thread.loan, _Loan(pool, pool.device.index, (0, 0))
    try:
        if outer is not None:
            outer.route(False)
        loan.cache = loan.new_cache()
        _thread.loan = loan
        _make_workspaces(loan)
        loan.route(True)
        yield
    finally:
        loan.route(False)
        _thread.loan = outer
        for cache in loan.held:
            torch._C._cuda_releasePool(loan.gpu, cache)
        if outer is not None:
            outer.route(True)


def _make_workspaces(loan: _Loan) -> None:
    """cuBLAS has one for each stream, which every model shares, so it must not sleep with one."""
    torch = sys.modules["torch"]
    if loan.is_capturing:
        return
    was_routed = loan.is_routed
    loan.route(False)
    try:
        with torch.cuda.device(loan.gpu):
            torch.cuda.current_blas_handle()
            x = torch.empty(16, 16, dtype=torch.float16, device="cuda")
            torch.addmm(x[0], x, x)  # With a bias it goes to cuBLASLt, which may have its own.
    finally:
        loan.route(was_routed)


@functools.cache
def _follow_streams_and_graphs() -> None:
    """torch has no hooks for these, so they are wrapped. Outside a loan, nothing changes."""
    cuda = sys.modules["torch"].cuda
    cuda.set_stream = _during_loans(cuda.set_stream, _set_stream)
    cuda.CUDAGraph.capture_begin = _during_loans(cuda.CUDAGraph.capture_begin, _begin_capture)
    cuda.CUDAGraph.capture_end = _during_loans(cuda.CUDAGraph.capture_end, _end_capture)


def _during_loans(original: Callable[..., Any], instead: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        if _thread.loan is None:
            return original(*arguments, **keywords)
        return instead(_thread.loan, original, *arguments, **keywords)

    return wrapped


def _set_stream(loan: _Loan, original: Callable[..., Any], stream: Any) -> None:
    original(stream)
    _make_workspaces(loan)


def _begin_capture(
    loan: _Loan, original: Callable[..., Any], graph: Any, pool: Any = None, *rest: Any, **more: Any
) -> None:
    """A graph needs its own cache, or later tensors would get the memory that it replays on."""
    _make_workspaces(loan)
    is_on_our_gpu = sys.modules["torch"].cuda.current_device() == loan.gpu
    if is_on_our_gpu and pool not in _ours and not _is_inductors():
        if pool in (None, (0, 0)):
            pool = loan.new_cache()
        else:
            pool = loan.of_graphs[pool] = loan.of_graphs.get(pool) or loan.new_cache()
    loan.route(False)
    try:
        original(graph, pool, *rest, **more)
        loan.is_capturing = True
    finally:
        loan.route(not loan.is_capturing)


def _is_inductors() -> bool:
    """Its graphs must have the pool that it names, since it goes on to inspect that."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "torch._inductor.cudagraph_trees" in callers


def _end_capture(loan: _Loan, original: Callable[..., Any], graph: Any) -> None:
    try:
        original(graph)
    finally:
        loan.is_capturing = False
        loan.route(True)
