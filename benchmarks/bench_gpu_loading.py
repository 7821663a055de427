"""Loading 4 GiB of safetensors to the GPU"""

import ctypes
import functools
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import safe_open

import tenspan as ts
from benchmarks import limits
from benchmarks.harness import Ceiling, Metric, Race, SelfTimedRace, best_times, featured
from benchmarks.memory import in_new_process

# A layer of an 8B model: its norms, Q, K, V, the attention's output, and the MLP.
LAYER = [(4096,)] * 2 + [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096)]
LAYER += [(14336, 4096), (14336, 4096), (4096, 14336)]
LAYERS, BY_COLUMNS = 10, ("5", "8")
RANK, RANKS = 1, 4
DIRECT_BYTES, DIRECT_READERS = 4 << 20, (4, 16)
HINT_BYTES, COLD_ROUNDS = 1 << 20, 3
NEAR_THE_LIMIT = 1.11  # A load that takes so much longer runs at 0.9 of the hardware's rate.


def write(path):
    values = torch.randn(14336 * 4096 + 999, device="cuda").bfloat16().cpu()
    tensors = {
        f"{layer}.{n}": values[layer * 9 + n :][: np.prod(shape)].view(shape)
        for layer in range(LAYERS)
        for n, shape in enumerate(LAYER)
    }
    safetensors.torch.save_file({name: t.clone() for name, t in tensors.items()}, path)
    os.sync()  # Write-back would compete with the rounds.
    return tensors


def by_tenspan(path):
    with ts.load(path) as file:
        tensors = {n: ts.empty(*file.info(n), device="cuda") for n in file}
        file.read_into(tensors)
    return tensors


def one_by_one(path):
    return dict(ts.load(path, device="cuda"))


def by_prefetch(path, threads=16):
    with safe_open(path, "pt", "cuda") as file, file.prefetch(threads=threads) as loader:
        return dict(iter(loader))


def by_instanttensor(path, is_cached=False):
    import instanttensor

    backend = instanttensor.BackendPolicy.BUFFERED if is_cached else None
    with instanttensor.safe_open(str(path), framework="pt", device=0, backend=backend) as file:
        return dict(file.tensors())


def finished(load, *arguments):
    loaded = load(*arguments)
    torch.cuda.synchronize()
    return loaded


def seconds(load, *arguments):
    torch.zeros(1, device="cuda").item()  # An engine has started CUDA before it loads.
    start = time.perf_counter()
    loaded = finished(load, *arguments)
    return time.perf_counter() - start if loaded else None


def first_call(load, *arguments):
    return min(in_new_process(seconds, load, *arguments) for _ in range(2))


def cached_pages(path):
    mapped = np.memmap(path, mode="r")
    pages = np.zeros(-(-len(mapped) // os.sysconf("SC_PAGESIZE")), np.uint8)
    start, size, found = map(ctypes.c_size_t, (mapped.ctypes.data, len(mapped), pages.ctypes.data))
    assert ctypes.CDLL(None).mincore(start, size, found) == 0
    return np.count_nonzero(pages & 1)


def cold(load, path):
    """One load's time, after the page cache has been shown to hold none of the file."""
    with open(path) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert cached_pages(path) == 0, "the file stays cached: set TMPDIR to a folder on a disk"
    return seconds(load, path)


@functools.cache
def cold_in_turns(path):
    """Each load's best time. A shared disk's rate drifts, so its own is taken in the same turns."""
    loads = [by_tenspan, by_prefetch, by_instanttensor, by_read_ahead]
    direct = [functools.partial(by_direct_reads, threads=n) for n in DIRECT_READERS]
    rounds = [[cold(load, path) for load in loads + direct] for _ in range(COLD_ROUNDS)]
    best = list(map(min, zip(*rounds, strict=True)))
    return dict(zip(loads, best, strict=False)) | {by_direct_reads: min(best[len(loads) :])}


def from_disk(load, path):
    return cold_in_turns(path)[load]


def by_direct_reads(path, threads):
    """What the disk can do: many large reads at once, past the page cache."""
    return by_reads(path, threads, os.O_DIRECT, DIRECT_BYTES)


def by_reads(path, threads, flags, size):
    """Each thread reads its share into one buffer, again and again."""
    descriptor = os.open(path, os.O_RDONLY | flags)

    def read(number):
        buffer = ts.empty(size, ts.uint8).to_numpy()
        for offset in range(number * size, path.stat().st_size, threads * size):
            os.preadv(descriptor, [buffer], offset)

    with ThreadPoolExecutor(threads) as pool:
        done = list(pool.map(read, range(threads)))
    os.close(descriptor)
    return done


def by_read_ahead(path):
    """What the page cache can do: it is filled in order, and nothing is copied out of it."""
    offsets = range(0, path.stat().st_size, HINT_BYTES)
    with open(path, "rb", buffering=0) as file:
        for offset in offsets:
            os.posix_fadvise(file.fileno(), offset, HINT_BYTES, os.POSIX_FADV_WILLNEED)
        return [os.pread(file.fileno(), 1, offset) for offset in offsets]


class Rank:
    """One rank's parameters, with each one's index in the whole."""

    def __init__(self, path, tensors):
        self.path, self.tensors, self.targets = path, tensors, {}
        for name, t in tensors.items():
            axis = int(name.endswith(BY_COLUMNS))
            share = t.shape[axis] // RANKS
            own = slice(None) if t.ndim == 1 else slice(RANK * share, (RANK + 1) * share)
            index = (slice(None), own)[-1 - axis :]
            self.targets[name] = index, torch.empty_like(t[index], device="cuda")
        self.nbytes = sum(t.nbytes for _, t in self.targets.values())

    def ours(self):
        ts.load(self.path).read_into(self.targets)

    def by_get_slice(self):
        with safe_open(self.path, "pt") as file:
            for name, (index, parameter) in self.targets.items():
                parameter.copy_(file.get_slice(name)[index])

    def by_plan(self):
        """A plan can cut only rows, so columns are cut on the GPU."""
        plan = {n: i[0] if i[0] != slice(None) else None for n, (i, _) in self.targets.items()}
        with safe_open(self.path, "pt", "cuda") as file, file.prefetch(plan, threads=16) as loader:
            for name, t in loader:
                index, parameter = self.targets[name]
                parameter.copy_(t if plan[name] else t[index])

    def arrived(self, _):
        return all(t.cpu().equal(self.tensors[n][i]) for n, (i, t) in self.targets.items())


def gpu_rows(path):
    tensors = write(path)
    nbytes = sum(t.nbytes for t in tensors.values())

    def matches(loaded):
        loaded = loaded or by_tenspan(path)
        return all(loaded[name].to_torch().cpu().equal(t) for name, t in tensors.items())

    def race(kind, job, timed, ours, peer_name, peer, floor, limit=limits.UPLOAD):
        sides = (functools.partial(timed, side, path) for side in (ours, peer))
        return kind(job, next(sides), peer_name, next(sides), floor, matches, nbytes, limit=limit)

    def beside(hardware, job, rate, ours):
        def ratio():
            return ours() * rate() / nbytes

        return featured(Ceiling(job, ratio, NEAR_THE_LIMIT, f"× the time of {hardware} alone", 2))

    job, prefetch = "in the page cache", "safetensors prefetch"
    cached = race(Race, job, finished, by_tenspan, prefetch, by_prefetch, 1.05)
    yield featured(cached, "4 GiB of safetensors to the GPU")
    buffered = functools.partial(by_instanttensor, is_cached=True)
    yield race(Race, job, finished, by_tenspan, "InstantTensor", buffered, 1.05)
    yield beside("PCIe", job, limits.UPLOAD, lambda: min(best_times(cached.ours)))
    reads = functools.partial(by_reads, path, ts.get_num_threads(), 0, HINT_BYTES)
    unit = "× the time of reading it alone"
    yield featured(Metric(job, lambda: np.divide(*best_times(cached.ours, reads)), unit, 2))
    yield race(Race, f"{job}, one by one", finished, one_by_one, prefetch, by_prefetch, None)
    job, usual = "as the first call in a new process", functools.partial(by_prefetch, threads=8)
    yield featured(race(SelfTimedRace, job, first_call, by_tenspan, prefetch, usual, 2))

    rank, job = Rank(path, tensors), f"rank {RANK} of {RANKS}'s rows and columns, into parameters"
    ours = functools.partial(finished, rank.ours)
    for name, peer, floor in (("get_slice", rank.by_get_slice, 3), (prefetch, rank.by_plan, 1)):
        peer = functools.partial(finished, peer)
        row = Race(job, ours, name, peer, floor, rank.arrived, rank.nbytes, limit=limits.UPLOAD)
        yield featured(row)

    def disk(load=by_direct_reads):
        return nbytes / from_disk(load, path)

    for name, peer in ((prefetch, by_prefetch), ("InstantTensor", by_instanttensor)):
        yield featured(race(SelfTimedRace, "from disk", from_disk, by_tenspan, name, peer, 1, disk))
    ours = functools.partial(from_disk, by_tenspan, path)
    yield beside("the disk", "from disk", disk, ours)
    yield beside("filling the page cache", "from disk", lambda: disk(by_read_ahead), ours)


def rows():
    if ts.device_count():
        with tempfile.TemporaryDirectory() as folder:
            yield from gpu_rows(Path(folder, "model.safetensors"))
