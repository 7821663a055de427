"""A Hypothesis state machine that puts two pools to sleep and wakes them, among other calls."""

import gc
from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import tenspan as ts
from tests.support.common import assert_refused

picks = st.sampled_from(range(12))
# Blocks under 2 MiB share their pages.
counts = st.sampled_from([1, 300, 200_000, 524_224, 524_288, 600_000, 1_500_000])
holding = precondition(lambda machine: machine.held)


@dataclass(eq=False)
class Held:
    pool: int
    value: object  # A tensor, or a torch tensor that was exported or lent.
    model: np.ndarray
    address: int


class SleepMachine(RuleBasedStateMachine):
    device = "cpu"

    def __init__(self):
        super().__init__()
        self.pools = [ts.Pool(self.device, sleepable=True) for _ in range(2)]
        self.is_asleep, self.held, self.number = [False, False], [], 0

    def pick(self, number):
        return self.held[number % len(self.held)]

    def values(self, count):
        self.number += 1
        return np.arange(self.number, self.number + count, dtype=np.int32)

    @initialize()
    def start(self):
        for pool, count in [(0, 300), (0, 600_000), (1, 300)]:
            self.allocate(pool, count)

    @rule(pool=st.integers(0, 1), count=counts)
    def allocate(self, pool, count):
        if self.is_asleep[pool]:
            return assert_refused(ts.DeviceError, ts.empty, count, pool=self.pools[pool])
        t = ts.zeros(count, ts.int32, pool=self.pools[pool])
        assert not t.to_numpy(copy=True).any()
        model = self.values(count)
        return self.held.append(Held(pool, t.copy_from(model), model, t.ptr))

    @precondition(lambda machine: machine.device == "cuda")
    @rule(pool=st.integers(0, 1), count=counts)
    def lend(self, pool, count):
        if self.is_asleep[pool]:
            return assert_refused(ts.DeviceError, self.pools[pool].lend, "torch")
        model = self.values(count)
        with self.pools[pool].lend("torch"):
            x = torch.from_numpy(model).cuda()
        return self.held.append(Held(pool, x, model, x.data_ptr()))

    @holding
    @rule(number=picks)
    def view(self, number):
        held = self.pick(number)
        if len(held.model) > 1:
            self.held.append(Held(held.pool, held.value[1:], held.model[1:], held.address + 4))

    @holding
    @rule(number=picks)
    def export(self, number):
        held = self.pick(number)
        if not isinstance(held.value, ts.Tensor):
            return None
        if self.is_asleep[held.pool]:
            return assert_refused(ts.DeviceError, held.value.to_torch)
        return self.held.append(Held(held.pool, held.value.to_torch(), held.model, held.address))

    @holding
    @rule(number=picks)
    def write(self, number):
        held = self.pick(number)
        values = self.values(len(held.model))
        if not self.is_asleep[held.pool]:
            ts.asarray(held.value).copy_from(values)
            held.model[:] = values
        elif isinstance(held.value, ts.Tensor) or self.device == "cuda":
            assert_refused(ts.DeviceError, lambda: ts.asarray(held.value).copy_from(values))

    @holding
    @rule(number=picks)
    def drop(self, number):
        self.held.remove(self.pick(number))

    @rule(pool=st.integers(0, 1), keep=st.booleans())
    def sleep(self, pool, keep):
        keep &= self.device == "cuda"
        self.pools[pool].sleep(keep=keep)
        for held in self.held:
            if held.pool == pool and not keep and not self.is_asleep[pool]:
                held.model[:] = 0
        self.is_asleep[pool] = True

    @rule(pool=st.integers(0, 1))
    def wake(self, pool):
        self.pools[pool].wake()
        self.is_asleep[pool] = False

    @rule()
    def trim(self):
        ts.trim()

    @invariant()
    def agrees_with_the_model(self):
        for pool, is_asleep in zip(self.pools, self.is_asleep, strict=True):
            stats = pool.stats()
            assert pool.asleep == is_asleep
            assert stats.reserved == 0 if is_asleep else stats.reserved >= stats.used
        for held in self.held:
            if not self.is_asleep[held.pool]:
                t = ts.asarray(held.value)
                assert t.ptr == held.address
                assert np.array_equal(t.to_numpy(copy=True), held.model)

    def teardown(self):
        self.held.clear()
        gc.collect(0)
        for pool in self.pools:
            pool.trim()
            assert pool.stats().used == 0
            pool.wake()
            assert pool.stats().reserved == 0


class GpuSleepMachine(SleepMachine):
    device = "cuda"
