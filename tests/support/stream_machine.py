"""The state machine on a GPU: several streams, often held back, and every kind of memory.

Looking at a tensor waits for it, which would hide a race. So this machine looks only now and then,
and at the end. A copy that ran too early, or after its source was poisoned, still shows by then.
"""

import torch
from hypothesis.stateful import precondition, rule

import tenspan as ts
from tests.support.memory_machine import POISON, HostMachine, assert_same, picks

DELAY_CYCLES = 16_000_000  # about 8 ms: several steps


class GpuMachine(HostMachine):
    devices = ("cuda", "pinned", "cuda", "managed", "cpu")
    # Under a limit, a refusal would depend on how far the GPU has got.
    pool_kinds = ("default", "own", "default", "uncached")

    def __init__(self):
        super().__init__()
        self.streams = [ts.Stream() for _ in range(3)]
        self.torch_streams = [stream.to_torch() for stream in self.streams]
        self.for_poison = torch.cuda.Stream()
        self.readings = []

    def stream(self, lane):
        number, late = lane
        if late:
            with torch.cuda.stream(self.torch_streams[number]):
                torch.cuda._sleep(DELAY_CYCLES)
        return self.streams[number]

    def in_torch(self, lane):
        self.stream(lane)
        return torch.cuda.stream(self.torch_streams[lane[0]])

    def finish_work(self):
        torch.cuda.synchronize()

    def poison(self, backing):
        with torch.cuda.stream(self.for_poison):
            backing.fill_(POISON)

    def lend(self, device, values, lane):
        on_host = super().lend("cpu", values, lane)
        if device == "cpu":
            return on_host
        with self.in_torch((lane[0], False)):
            ready = on_host.cuda()
            backing = torch.full_like(ready, POISON)
        with self.in_torch(lane):
            return backing.copy_(ready)

    def check_export(self, holder):
        """An export is ready at once: on the host, or on its consumer's stream."""
        if holder.kind == "torch" and holder.held.is_cuda:
            with self.in_torch(holder.lane):
                self.readings.append((holder.held.clone(), holder.model.copy()))
        else:
            self.check_contents(holder)

    def after_each_step(self):
        pass

    @precondition(lambda self: self.holders_of(["tensor"]))
    @rule(number=picks)
    def look(self, number):
        holder = self.pick(number, "tensor")
        self.touch(holder)
        self.check_contents(holder)

    def teardown(self):
        try:
            super().teardown()
        finally:
            self.finish_work()
        for reading, model in self.readings:
            assert_same(reading.cpu().numpy(), model)
