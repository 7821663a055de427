"""The state machine on a GPU: several streams, often held back, and every kind of memory.

Looking at a tensor waits for it, which would hide a race. So this machine looks only now and then,
and at the end. A copy that ran too early, or after its source was poisoned, still shows by then.

There are three kinds of actor: tenspan on named streams, consumers of exports on those streams, and
a framework that changes its current stream and uses its own tensors between tenspan's calls.
"""

import torch
from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

import tenspan as ts
from tests.support.memory_machine import POISON, UNNAMED, HostMachine, dtypes, picks
from tests.support.memory_model import Holder, Memory, assert_same

DELAY_CYCLES = 16_000_000  # about 8 ms: several steps
CALLS = [(name, lane) for name in ("write", "copy to", "copy of") for lane in (UNNAMED, 0, UNNAMED)]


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
        self.frameworks_streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
        self.frameworks_streams.append(torch.cuda.Stream())
        self.frameworks_own = {}  # by memory: a holder of the tensor that tenspan imported
        self.used_by_framework = set()
        # The way back from a named stream is the caller's, so the framework synchronises first.
        self.used_elsewhere, self.touched, self.named_a_stream = set(), set(), False

    def stream(self, lane):
        number, late = lane
        named = number != UNNAMED
        self.named_a_stream |= named
        if late:
            with torch.cuda.stream(self.torch_streams[number] if named else None):
                torch.cuda._sleep(DELAY_CYCLES)
        return self.streams[number] if named else None

    def in_torch(self, lane):
        self.stream(lane)
        if any(memory in self.used_by_framework for memory in self.touched):
            self.torch_streams[lane[0]].wait_stream(torch.cuda.current_stream())
        return torch.cuda.stream(self.torch_streams[lane[0]])

    def touch(self, holder):
        self.touched.add(holder.memory)
        super().touch(holder)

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
        if self.named_a_stream:
            self.used_elsewhere |= self.touched
        self.touched, self.named_a_stream = set(), False

    @precondition(lambda self: self.holders_of(["tensor"]))
    @rule(number=picks)
    def look(self, number):
        holder = self.pick(number, "tensor")
        self.touch(holder)
        self.check_contents(holder)

    # The framework

    @rule(number=picks)
    def framework_changes_its_stream(self, number):
        stream = self.frameworks_streams[number % len(self.frameworks_streams)]
        stream.wait_stream(torch.cuda.current_stream())  # as a correct torch program does
        torch.cuda.set_stream(stream)

    @rule(dtype=dtypes, pinned=st.booleans())
    def framework_shares_a_tensor(self, dtype, pinned):
        elements = self.values((16,), dtype)
        x = torch.from_numpy(elements)
        x = x.pin_memory() if pinned else x.cuda()
        memory = Memory(x.data_ptr(), elements, elements.size)
        imported = Holder(ts.asarray(x), "tensor", memory, elements[...])
        self.frameworks_own[memory] = Holder(x, "torch", memory, elements[...], imported.route)
        self.memories.append(memory)
        self.holders.append(imported)

    def frameworks_tensors(self):
        own = [holder for memory, holder in self.frameworks_own.items() if self.is_alive(memory)]
        return self.holders_of(["torch"]) + own

    @precondition(lambda self: self.frameworks_tensors())
    @rule(number=picks, before=st.booleans(), late=st.booleans(), call=st.sampled_from(CALLS))
    def framework_uses_its_tensor(self, number, before, late, call):
        """It reads and writes around a call on the same memory, which names no stream or one."""
        fitting = self.frameworks_tensors()
        holder = fitting[~(number % len(fitting))]
        if before:
            self.read_and_write(holder, late)
        tensors = self.holders_of(["tensor"])[::-1]
        place = next((i for i, t in enumerate(tensors) if t.memory is holder.memory), None)
        if place is not None:
            name, lane = call
            if name == "write":
                self.write(place, before, (lane, late))
            else:
                to, of = (place, number) if name == "copy to" else (number, place)
                self.copy(to, of, (lane, late))
            self.after_each_step()
        self.read_and_write(holder, late and not before)

    def read_and_write(self, holder, late):
        if holder.memory in self.used_elsewhere:
            self.finish_work()
            self.used_elsewhere.clear()
        self.touch(holder)
        self.used_by_framework.add(holder.memory)
        self.stream((UNNAMED, late))
        self.readings.append((holder.held.clone(), holder.model.copy()))
        if holder.model.flags.writeable:
            holder.model[...] = value = next(self.numbers) % 97
            holder.held.fill_(value)

    def teardown(self):
        try:
            super().teardown()
        finally:
            self.finish_work()
            torch.cuda.set_stream(torch.cuda.default_stream())
        for reading, model in self.readings:
            assert_same(reading.cpu().numpy(), model)
