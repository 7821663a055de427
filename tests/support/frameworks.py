"""torch and CuPy behind one interface, each with a side stream of its own."""

import contextlib

import numpy as np
import torch

import tenspan as ts
from tests.support.common import needs
from tests.support.streams import COUNT, stall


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
