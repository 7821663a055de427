"""A Hypothesis state machine that does to tensors what it does to a NumPy model of them.

The model says what each holder contains and where, which calls are refused, and when each memory
is released.
"""

import contextlib
import gc
import itertools
import math
import mmap
import sys
import weakref
from collections import Counter
from dataclasses import replace

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import tenspan as ts
from tests.support.common import assert_refused
from tests.support.memory_model import VIEWS, Holder, Memory, assert_same

POISON = 121  # no write uses it
MAPPED = 1 << 18  # elements: as 4-byte ones they leave malloc for pages of their own
MAX_SIZE = MAPPED + 8
LIMIT = 3 << 19
POOLS = {"default": None, "own": {}, "uncached": {"cache_limit": 0}, "limited": {"limit": LIMIT}}

GROWTHS = ("moves", "in place", "shared")
WRAPPINGS = ("deleter", "owner", "both", "cycle", "numpy", "buffer", "torch", "torch view")
EXPORTS = {
    "numpy": ts.Tensor.to_numpy,
    "buffer": memoryview,
    "numpy by dlpack": np.from_dlpack,
    "torch": ts.Tensor.to_torch,
    "capsule": lambda t: t.__dlpack__(max_version=(1, 0)),
    "legacy capsule": lambda t: t.__dlpack__(),
}

totals = Counter()

picks = st.sampled_from(range(12))
dtypes = st.sampled_from(["int32", "float32", "uint8"])
shapes = st.sampled_from(
    [(4,), (2, 3), (16,), (17,), (3, 2, 4), (0,), (2, 0), (), (300,), (MAPPED,), (MAPPED + 10, 1)]
)
lanes = st.tuples(st.integers(0, 2), st.booleans())  # a stream, and whether it is held back first
UNNAMED = 3  # the lane of a call without `stream=`
call_lanes = st.tuples(st.sampled_from([0, 1, 2, UNNAMED, UNNAMED]), st.booleans())


class Owner:
    pass


def line_of(t):
    return t[(0,) * (t.ndim - 1)] if t.ndim else t[None]


def has(*kinds):
    return precondition(lambda machine: machine.holders_of(kinds))


class HostMachine(RuleBasedStateMachine):
    """Run it with the collector off, and unfreeze that afterwards.

    `GpuMachine` overrides the first few methods.
    """

    devices = ("cpu",)
    pool_kinds = tuple(POOLS)

    def stream(self, lane):
        """The stream for the next call."""

    def in_torch(self, lane):
        return contextlib.nullcontext()

    def finish_work(self):
        """Orders what tenspan cannot see."""

    def poison(self, backing):
        backing.fill_(POISON)

    def lend(self, device, values, lane):
        """A torch tensor that will hold `values` once the lane's stream has run."""
        return torch.from_numpy(values.copy()).clone()

    def check_export(self, holder):
        self.check_contents(holder)

    def after_each_step(self):
        for holder in self.holders:
            self.check_contents(holder)
        self.check_accounts()

    def __init__(self):
        super().__init__()
        self.holders, self.garbage, self.memories, self.pools = [], [], [], {}
        self.backings, self.numbers = [], itertools.count()
        gc.collect()
        gc.freeze()  # or each collection would visit all of torch and of Hypothesis's history
        self.used_before = ts.memory_stats("cpu").used
        totals["examples"] += 1

    # The model's bookkeeping

    def holders_of(self, kinds):
        return [holder for holder in self.holders if holder.kind in kinds]

    def pick(self, number, *kinds):
        fitting = self.holders_of(kinds) if kinds else self.holders
        return fitting[~(number % len(fitting))]

    def users_of(self, memory):
        return [holder for holder in self.holders + self.garbage if holder.memory is memory]

    def is_alive(self, memory):
        return memory.in_a_cycle or bool(self.users_of(memory))

    def touch(self, holder):
        """An import and its source know nothing of each other's work."""
        if holder.memory.last_route not in (None, holder.route):
            self.finish_work()
        holder.memory.last_route = holder.route

    def values(self, shape, dtype):
        first = next(self.numbers)
        return np.resize(np.arange(first, first + 97, dtype=int) % 97 + 1, shape).astype(dtype)

    def pool_for(self, device, kind):
        if kind != "default" and (device, kind) not in self.pools:
            self.pools[device, kind] = ts.Pool(device, **POOLS[kind])
        return self.pools.get((device, kind))

    def new_memory(self, t, length, pool):
        """For a tensor that tenspan has just allocated. `pool` is its device and kind."""
        elements = np.zeros(length, t.dtype.name)
        memory = Memory(t.ptr, elements, 0, pool, t.capacity * elements.itemsize)
        for other in self.memories if t.ptr else ():
            if other.address and self.is_alive(other):
                start, stop = other.address, other.address + other.counted
                assert stop <= t.ptr or t.ptr + memory.counted <= start, "live memory was reused"
        self.memories.append(memory)
        return memory

    def is_out_of_room(self, pool, nbytes):
        counts = [m.counted for m in self.memories if m.pool == pool and self.is_alive(m)]
        return pool[1] == "limited" and sum(n + mmap.PAGESIZE for n in [*counts, nbytes]) > LIMIT

    def initialise(self, holder, lane):
        """Writes the elements that a tensor has gained."""
        memory, size = holder.memory, holder.model.size
        if size > memory.written:
            memory.address = memory.address or holder.held.ptr
            value = next(self.numbers) % 97
            holder.held.flatten()[memory.written :].fill(value, stream=self.stream(lane))
            memory.elements[memory.written : size], memory.written = value, size

    # Making tensors

    @initialize(place=st.tuples(picks, picks), how=st.sampled_from(WRAPPINGS))
    def start(self, place, how):
        """Hypothesis switches rules off at random, so each example begins with a bit of all."""
        for growth in GROWTHS:
            self.allocate((2, 3), "int32", place, growth, 0, "full", (0, False))
        self.wrap((3, 4), "int32", place[0], how, 0, (0, False))
        self.view(0, "alternate")
        self.export(0, list(EXPORTS)[place[1] % len(EXPORTS)], (0, False))

    @rule(
        shape=shapes,
        dtype=dtypes,
        place=st.tuples(picks, picks),
        growth=st.sampled_from(GROWTHS),
        spare=st.sampled_from([0, 5]),
        how=st.sampled_from(["empty", "zeros", "full"]),
        lane=call_lanes,
    )
    def allocate(self, shape, dtype, place, growth, spare, how, lane):
        device = self.devices[place[0] % len(self.devices)]
        pool = device, self.pool_kinds[place[1] % len(self.pool_kinds)]
        size = math.prod(shape)
        options = {"dtype": dtype, "device": device, "pool": self.pool_for(*pool)}
        options |= {"capacity": size + spare if spare else None, "shared": growth == "shared"}
        options |= {"max_size": MAX_SIZE if growth == "in place" else None}
        arguments = (shape, 9) if how == "full" else (shape,)
        if device in {"in place": ("pinned", "managed"), "shared": ("managed",)}.get(growth, ()):
            return assert_refused(ValueError, getattr(ts, how), *arguments, **options)
        if growth == "in place" and size + spare > MAX_SIZE:
            return assert_refused(ts.CapacityError, getattr(ts, how), *arguments, **options)
        try:
            t = getattr(ts, how)(*arguments, **options, stream=self.stream(lane))
        except ts.OutOfMemoryError:
            assert self.is_out_of_room(pool, (size + spare) * np.dtype(dtype).itemsize)
            return None
        memory = self.new_memory(t, MAX_SIZE if growth == "in place" else size + spare, pool)
        if how != "empty":
            memory.elements[:size], memory.written = 9 if how == "full" else 0, size
        model, room = memory.elements[:size].reshape(shape), memory.elements[: size + spare]
        self.holders.append(Holder(t, "tensor", memory, model, room=room, growth=growth, pool=pool))
        return self.initialise(self.holders[-1], lane)

    @rule(
        shape=shapes.filter(math.prod),
        dtype=dtypes,
        place=picks,
        how=st.sampled_from(WRAPPINGS),
        spare=st.sampled_from([0, 5]),
        lane=lanes,
    )
    def wrap(self, shape, dtype, place, how, spare, lane):
        on_host = how in ("numpy", "buffer") or "cuda" not in self.devices or place % 4 == 3
        is_blob = how in ("deleter", "owner", "both", "cycle")
        size = math.prod(shape)
        elements = self.values(size + spare * is_blob, dtype)
        backing = self.lend("cpu" if on_host else "cuda", elements, lane)
        memory = Memory(backing.data_ptr(), elements, elements.size)
        holder = Holder(None, "tensor", memory, elements[:size].reshape(shape), room=elements)
        lane = lane[0], False
        if is_blob:
            holder.held = self.blob(backing, memory, shape, how, None if on_host else lane)
        elif how in ("numpy", "buffer"):
            array = backing.numpy().reshape(shape)
            weakref.finalize(array, self.deleter(backing, memory), memory.address)
            holder.held = ts.asarray(array if how == "numpy" else memoryview(array))
        else:
            with self.in_torch(lane):
                x = backing.view(shape)
                holder.held = ts.asarray(x) if how == "torch" else ts.TorchView(x)
            if how == "torch view":
                holder.growth, holder.source = "with torch", x
        self.memories.append(memory)
        self.holders.append(holder)

    def deleter(self, backing, memory):
        def delete(address):
            memory.returns.append(address)
            self.poison(backing)

        memory.is_lent = True
        self.backings.append(backing)
        return delete

    def blob(self, backing, memory, shape, how, lane):
        delete, owner = self.deleter(backing, memory), None
        if how != "deleter":
            owner = Owner()
            memory.owner = weakref.ref(owner)
        if how == "owner":
            weakref.finalize(owner, delete, memory.address)
        t = ts.from_blob(
            memory.address,
            shape,
            memory.elements.dtype,
            capacity=memory.elements.size,
            owner=owner,
            deleter=None if how == "owner" else delete,
            stream=lane and self.stream(lane),
        )
        if how == "cycle":
            owner.tensor, memory.in_a_cycle = t[...], True
        return t

    @has("tensor")
    @rule(number=picks, name=st.sampled_from(list(VIEWS)))
    def view(self, number, name):
        parent, (of_tensor, of_model) = self.pick(number, "tensor"), VIEWS[name]
        try:
            model = of_model(parent.model)
        except (IndexError, ValueError) as error:
            return assert_refused(type(error), of_tensor, parent.held)
        view = Holder(of_tensor(parent.held), "tensor", parent.memory, model, parent.route)
        return self.holders.append(view)

    @has("tensor")
    @rule(number=picks, place=picks, dtype=st.none() | dtypes, lane=call_lanes)
    def convert(self, number, place, dtype, lane):
        old, device = self.pick(number, "tensor"), self.devices[place % len(self.devices)]
        self.touch(old)
        t = ts.asarray(old.held, dtype, device=device, copy=True, stream=self.stream(lane))
        memory = self.new_memory(t, t.size, (device, "default"))
        memory.elements[:], memory.written = old.model.reshape(-1), t.size
        model = memory.elements.reshape(old.model.shape)
        self.holders.append(Holder(t, "tensor", memory, model, growth="moves", pool=memory.pool))

    # Writing

    @has("tensor")
    @rule(number=picks, from_array=st.booleans(), lane=call_lanes)
    def write(self, number, from_array, lane):
        holder = self.pick(number, "tensor")
        value = self.values(holder.model.shape if from_array else (), holder.model.dtype)
        write = holder.held.copy_from if from_array else holder.held.fill
        if not holder.model.flags.writeable:
            return assert_refused(ValueError, write, value)
        self.touch(holder)
        write(value if from_array else value.item(), stream=self.stream(lane))
        holder.model[...] = value
        return None

    @has("tensor")
    @rule(to=picks, of=picks, lane=call_lanes)
    def copy(self, to, of, lane):
        dst, src = self.pick(to, "tensor"), self.pick(of, "tensor")
        if not (dst.model.flags.writeable and dst.model.size and src.model.size):
            return
        sides = [dst.held, src.held, dst.model, src.model]
        if dst.model.shape != src.model.shape:
            sides = [line_of(side) for side in sides]
            sides = [side[: min(map(len, sides))] for side in sides]
        self.touch(src)
        self.touch(dst)
        sides[0].copy_from(sides[1], stream=self.stream(lane))
        sides[2][...] = sides[3].copy()
        if dst.memory is src.memory and dst.route is not src.route:
            self.finish_work()

    @has("numpy", "buffer", "numpy by dlpack", "torch")
    @rule(number=picks, late=st.booleans())
    def write_through_an_export(self, number, late):
        holder = self.pick(number, "numpy", "buffer", "numpy by dlpack", "torch")
        if not holder.model.flags.writeable:
            assert not np.asarray(holder.held).flags.writeable
            return
        self.finish_work()  # a consumer follows only what came before its export
        self.touch(holder)
        holder.model[...] = value = next(self.numbers) % 97
        if holder.kind == "torch":
            with self.in_torch((holder.lane[0], late)):
                holder.held.fill_(value)
        else:
            np.asarray(holder.held)[...] = value

    # Handing out and back

    @has("tensor")
    @rule(number=picks, kind=st.sampled_from(list(EXPORTS)), lane=lanes)
    def export(self, number, kind, lane):
        holder = self.pick(number, "tensor")
        model, t = holder.model, holder.held
        axes = zip(model.shape, model.strides, strict=True)
        runs_backwards = model.size and any(length > 1 and step < 0 for length, step in axes)
        if kind == "numpy by dlpack" and t.device.kind == "cuda":
            return None  # NumPy refuses it, in its own way
        if (
            (kind in ("numpy", "buffer") and t.device.kind == "cuda")
            or (kind not in ("numpy", "buffer") and runs_backwards)
            or (kind in ("torch", "legacy capsule") and not model.flags.writeable)
        ):
            return assert_refused(BufferError, EXPORTS[kind], t)
        self.touch(holder)
        with self.in_torch((lane[0], False)):
            export = Holder(EXPORTS[kind](t), kind, holder.memory, model[...], holder.route)
        export.lane = lane
        if kind == "numpy by dlpack" and not model.size:
            export.model = model.copy()  # given no address, NumPy makes it writable
        self.holders.append(export)
        return self.check_export(export)

    @has(*EXPORTS)
    @rule(number=picks)
    def take_back(self, number):
        export = self.pick(number, *EXPORTS)
        with self.in_torch((export.lane[0], False)):
            t = ts.asarray(export.held, copy=False)
        self.holders.append(Holder(t, "tensor", export.memory, export.model[...]))
        if export.kind.endswith("capsule"):
            assert_refused(ValueError, ts.asarray, export.held)
            self.holders.remove(export)
            self.backings.append(export.held)  # once used, it must hold nothing

    # Resizing and letting go

    def obstacle_to_resizing(self, holder, size):
        if holder.room is None:
            return ValueError
        if size <= holder.room.size:
            return None
        if holder.growth == "in place":
            return ts.CapacityError if size > MAX_SIZE else None
        if holder.growth is None:
            return ts.CapacityError
        return BufferError if holder.room.size and len(self.users_of(holder.memory)) > 1 else None

    @has("tensor")
    @rule(number=picks, shape=shapes, lane=call_lanes, prefer_growable=st.booleans())
    def resize(self, number, shape, lane, prefer_growable):
        growable = [holder for holder in self.holders if holder.growth and prefer_growable]
        holder = growable[~(number % len(growable))] if growable else self.pick(number, "tensor")
        size, t, old = math.prod(shape), holder.held, holder.memory
        if error := self.obstacle_to_resizing(holder, size):
            return assert_refused(error, t.resize, shape)
        self.touch(holder)
        try:
            t.resize(shape, stream=self.stream(lane))
        except ts.OutOfMemoryError:
            assert self.is_out_of_room(holder.pool, size * old.elements.itemsize)
            return None
        if size > holder.room.size:
            self.grow(holder, size)
        holder.model = holder.room[:size].reshape(shape)
        return self.initialise(holder, lane) if holder.growth else None

    def grow(self, holder, size):
        old, t, kept = holder.memory, holder.held, holder.model.reshape(-1)
        if holder.growth == "in place" and old.pool:
            old.counted = size * old.elements.itemsize
        else:
            holder.memory = None  # so that a block which it has outgrown may be extended
            length = MAX_SIZE if holder.growth == "in place" else size
            holder.memory = self.new_memory(t, length, holder.pool)
            holder.memory.elements[: kept.size], holder.memory.written = kept, kept.size
        holder.room = holder.memory.elements[:size]

    @has("tensor")
    @rule(number=picks, lane=lanes)
    def release(self, number, lane):
        holder = self.pick(number, "tensor")
        old = holder.memory
        holder.held.release()
        holder.memory = Memory(0, np.zeros(0, old.elements.dtype), 0)
        holder.room = holder.memory.elements[:]
        holder.room.flags.writeable = holder.model.flags.writeable
        holder.model = holder.room
        if holder.growth == "with torch":
            holder.growth = holder.source = None
            assert_refused(ts.CapacityError, holder.held.resize, 1)
        self.scribble(old, lane)

    @precondition(lambda self: self.holders)
    @rule(number=picks, everything_on_it=st.booleans(), lane=lanes)
    def drop(self, number, everything_on_it, lane):
        memory = self.pick(number).memory
        going = self.users_of(memory) if everything_on_it else [self.pick(number)]
        for holder in [holder for holder in going if holder in self.holders]:
            self.holders.remove(holder)
            holder.held = holder.source = None
            self.after_each_step()
        self.scribble(memory, lane)

    def scribble(self, memory, lane):
        """Poisons the block that a pool would lend next, which is this one if it has gone back."""
        if memory.pool and memory.pool[1] != "limited":
            device, pool, stream = memory.pool[0], self.pool_for(*memory.pool), self.stream(lane)
            ts.full(memory.counted, POISON, "uint8", device=device, pool=pool, stream=stream)

    @precondition(lambda self: self.holders)
    @rule(number=picks)
    def lose_in_a_cycle(self, number):
        holder = self.pick(number)
        cycle = [holder.held]
        cycle.append(cycle)
        self.holders.remove(holder)
        self.garbage.append(replace(holder, held=None, source=None))

    @rule()
    def collect(self):
        while True:  # an export in one cycle can hold another, and so can an import's GPU work
            if any(memory.in_a_cycle for memory in self.memories):
                ts.trim()
            if not gc.collect():
                break
        self.garbage.clear()
        for memory in self.memories:
            memory.in_a_cycle &= bool(self.users_of(memory))

    @rule()
    def trim(self):
        ts.trim()
        self.check_accounts()
        for key, pool in self.pools.items():
            if not any(memory.pool == key and self.is_alive(memory) for memory in self.memories):
                assert pool.stats().reserved == 0

    # Checks

    @invariant()
    def agrees_with_the_model(self):
        totals["steps"] += 1
        for holder in self.holders_of(["tensor"]):
            t, model = holder.held, holder.model
            assert (t.shape, t.readonly) == (model.shape, not model.flags.writeable)
            assert t.ptr == (holder.address if model.size else 0)
            assert t.capacity == (model if holder.room is None else holder.room).size
        for memory in self.memories:
            assert not (memory.returns and self.is_alive(memory)), "the deleter ran early"
        self.after_each_step()

    def check_contents(self, holder):
        held, model = holder.held, holder.model
        if holder.kind == "tensor":
            assert_same(held.to_numpy(copy=held.device.kind == "cuda"), model)
        elif holder.kind == "torch":
            assert held.data_ptr() == holder.address or not model.size, "a secret copy"
            assert_same(held.cpu().numpy(), model)
        elif not holder.kind.endswith("capsule"):
            assert np.asarray(held).ctypes.data == holder.address or not model.size, "a secret copy"
            assert_same(np.asarray(held), model)
        if holder.source is not None:
            self.finish_work()
            # numpy() on the source itself would fix its storage in place.
            assert_same(holder.source.clone().cpu().numpy(), model)

    def check_accounts(self):
        """Call it when no dropped memory waits for the GPU."""
        used = Counter()
        for memory in self.memories:
            alive = self.is_alive(memory)
            used[memory.pool] += memory.counted * alive
            assert memory.returns == [memory.address] * (memory.is_lent and not alive)
            assert memory.owner is None or (memory.owner() is not None) == alive
        self.memories = [m for m in self.memories if m.is_lent or self.is_alive(m)]
        if self.devices == ("cpu",):  # GPU work may keep scratch in the default pools
            assert ts.memory_stats("cpu").used - self.used_before == used["cpu", "default"]
        for key, pool in self.pools.items():
            stats = pool.stats()
            assert used[key] == stats.used <= min(stats.reserved, stats.peak)
            assert key[1] != "limited" or stats.reserved <= LIMIT

    def teardown(self):
        if sys.exception() is not None:  # after a failure, a second would hide it
            self.holders.clear()
            return
        for holder in self.holders:
            self.touch(holder)
            if holder.kind != "tensor":
                self.finish_work()
            self.check_contents(holder)
            holder.held = holder.source = None
        self.holders.clear()
        self.collect()
        self.trim()
        self.backings = self.memories = self.pools = None
