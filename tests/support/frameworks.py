"""torch and CuPy behind one interface, each with a side stream of its own."""

import contextlib

import numpy as np
import pytest
import torch

import tenspan as ts
from tests.support.common import needs
from tests.support.streams import COUNT, stall

CACHE = (16, 4096)
WRITES = {
    "copy": lambda t, sevens: t.copy_from(sevens),
    "cast": lambda t, sevens: t.copy_from(ts.asarray(sevens).astype("bfloat16")),
    "assignment": lambda t, sevens: t.__setitem__(..., sevens),
    "strided fill": lambda t, sevens: (t[::2].fill(7), t[1::2].fill(7)),
    "upload": lambda t, sevens: t.copy_from(np.full(COUNT, 7, "float32")),
    "overlap": lambda t, sevens: t.fill(7).copy_from(t[::-1]),
}


class TorchSide:
    take = staticmethod(ts.Tensor.to_torch)
    current_stream = staticmethod(torch.cuda.current_stream)

    def __init__(self):
        self.stream = torch.cuda.Stream()

    def current(self):
        return torch.cuda.stream(self.stream)

    def stall(self):
        return stall(self.stream)

    def new(self, value=0, shape=(COUNT,)):
        array = torch.full(shape, float(value), device="cuda")
        torch.cuda.synchronize()
        return array

    def pinned(self, value=0, shape=(COUNT,)):
        return torch.full(shape, float(value), pin_memory=True)

    @contextlib.contextmanager
    def capture(self):
        """Gives a function that replays the graph on the side stream, and waits for nothing."""
        graph = torch.cuda.CUDAGraph()

        def replay():
            with self.current():
                graph.replay()

        with torch.cuda.graph(graph):
            yield replay


class CupySide:
    take = staticmethod(ts.Tensor.to_cupy)

    def __init__(self):
        self.cupy = needs("cupy")
        self.current_stream = self.cupy.cuda.get_current_stream
        self.stream = self.cupy.cuda.Stream(non_blocking=True)

    def current(self):
        return self.stream

    def stall(self):
        return stall(torch.cuda.ExternalStream(self.stream.ptr))

    def new(self, value=0, shape=(COUNT,)):
        array = self.cupy.full(shape, value, "float32")
        torch.cuda.synchronize()
        return array

    def pinned(self, value=0, shape=(COUNT,)):
        array = needs("cupyx").empty_pinned(shape, np.float32)
        array[...] = value
        return array

    @contextlib.contextmanager
    def capture(self):
        graphs = []
        with self.stream:
            self.stream.begin_capture()
            try:
                yield lambda: graphs[0].launch(self.stream)
            finally:
                graphs.append(self.stream.end_capture())


SIDES = {"torch": TorchSide, "cupy": CupySide}


def distinct(array):
    torch.cuda.synchronize()
    return set(array.reshape(-1).tolist())


def stall_default():
    return stall(torch.cuda.default_stream())


def warmed(side):
    """Loading a kernel or growing a pool can wait for every stream, which would hide a race."""
    with side.current():
        x, cache, host = side.new(), side.new(0, CACHE), side.pinned(0, CACHE)
        for _ in range(2):
            x[...] = 7
            x += 1
            x[...] = x * 2
            cache[...] = 0
            assert float(x.max()) == 16 + float(cache[5].max())
            torch.cuda.synchronize()
            ts.copy_blocks(cache, host, [5], [9])
            ts.copy_blocks(host, cache, [5, 1], [9, 3])
            t = ts.asarray(x)
            assert ts.compare(t**2, t.astype("bfloat16") ** 2)
            assert ts.compare_logits(x.reshape(CACHE), x.reshape(CACHE))
            t[::2].fill(1)
            t.copy_from(t[::-1])
            torch.cuda.synchronize()
    return side


@pytest.fixture(params=SIDES)
def side(request):
    return warmed(SIDES[request.param]())
