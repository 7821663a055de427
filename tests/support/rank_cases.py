"""What each rank runs for test_sharded.py: `rank_cases.py BACKEND FOLDER`.

It writes the outcome of every case to FOLDER/<rank>.pickle, for the test to judge.
"""

import datetime
import pickle
import sys
from pathlib import Path

import numpy as np

import tenspan as ts

SHAPE = (5, 7, 6)
OPTIONS = {"atol": 0.01, "rtol": 0.001}


def reference():
    return np.random.default_rng(0).standard_normal(SHAPE).astype("float32")


def faulty():
    """Noise, mismatches all over, a NaN and an infinity."""
    rng = np.random.default_rng(1)
    actual = reference() + rng.normal(0, 1e-3, SHAPE).astype("float32")
    actual.flat[rng.choice(actual.size, 25, replace=False)] += rng.uniform(1, 2, 25)
    actual[3, 6, 5], actual[4, 0, 2] = np.nan, np.inf
    return actual


def replica(rank):
    actual = reference()
    actual[1, 2, :rank] += 1 / (1 + abs(rank - 2))  # rank 2's is the worst, and rank 3's the widest
    return actual


def addend(rank, dtype):
    values = np.random.default_rng(rank).integers(-50, 50, SHAPE)
    return (values * {"complex64": 1 + 2j, "int64": 2**53 + 1}.get(dtype, 1)).astype(dtype)


def spoilt_sum(size, dtype):
    total = sum(addend(rank, dtype) for rank in range(size))
    total.flat[::17] += 3
    return total


class UnpicklableError(Exception):
    def __init__(self, one, other):
        super().__init__(f"{one} and {other}")


class Raising:
    def __init__(self, error):
        self.error = error

    def __array__(self, *arguments, **options):
        raise self.error


def moved(*views):
    del views  # tenspan clears only its own frames
    raise BufferError("moved")


def cases(rank, size, group, device, folder):
    last = rank == size - 1
    expected = reference()

    def run(local, axis, whole=expected, **options):
        if isinstance(local, np.ndarray):
            local = ts.asarray(local, device=device)
        return ts.compare_sharded(local, whole, axis=axis, group=group, **options)

    def shard(array, axis):
        return np.array_split(array, size, axis)[rank]

    def moved_meanwhile(axis, local=expected):
        """It is read without complaint, and fails when the rank comes to use it."""
        module = ts.distributed.compare
        name = "copy_into" if axis == "sum" else "tally_elements"
        original = getattr(module, name)
        if last:
            setattr(module, name, moved)
        try:
            return run(local, axis)
        finally:
            setattr(module, name, original)

    def grown_after(failing_call, values):
        """The new size, and the error, which is kept meanwhile as a debugger would keep it."""
        local = ts.asarray(values, device=device, copy=True)
        try:
            failing_call(local)
        except (ValueError, BufferError) as error:
            return outcome(lambda: local.resize(1 << 16) or local.size), type(error).__name__

    for axis in (0, 1, -1):
        yield f"axis {axis}", lambda a=axis: run(shard(faulty(), a), a, **OPTIONS)
    yield "empty shards", lambda: run(faulty()[:, : 7 * (rank == size // 2)], 1, **OPTIONS)
    yield "equal_nan", lambda: run(shard(faulty(), 0), 0, faulty(), equal_nan=True)
    yield "nothing", lambda: run(expected[:0], 0, expected[:0])
    yield "nothing allowed", lambda: run(expected[:0], 0, expected[:0], allow_empty=True)
    ts.save(path := folder / f"reference{rank}.npy", expected)
    narrow = ts.asarray(shard(expected, 2), "bfloat16", device=device)
    yield "mapped", lambda: run(narrow, 2, ts.load(path, mmap=True))
    yield "replicas", lambda: run(replica(rank), None)
    tiny = 2e-6 * expected
    yield "tiny shards", lambda: run(shard(tiny, 1) * (not last), 1, tiny)
    yield "tiny replicas", lambda: run(tiny * (not last), None, tiny)
    yield "tiny sum", lambda: run(0 * tiny, "sum", tiny)
    mixed = np.float32([1, 1, 1, 2e-6])
    yield "one tiny shard", lambda: run(shard(mixed.round(), 0), 0, mixed)
    ts.distributed.compare.SUM_PIECE_BYTES = 200  # many pieces for each rank
    for dtype in ("float32", "int64", "complex64"):
        yield f"sum {dtype}", lambda d=dtype: run(addend(rank, d), "sum", spoilt_sum(size, d))
    yield "sum of scalars", lambda: run(np.array(2.0), "sum", np.array(2.0 * size))
    yield "sum past int8", lambda: run(np.array([100], "i1"), "sum", np.array([100 * size]))
    yield "sum past the reference", lambda: run(np.array([256], "i4"), "sum", np.zeros(1, "i1"))
    yield "sum beside a bool", lambda: run(np.array([2], "i4"), "sum", np.ones(1, bool))
    yield "sum past int64", lambda: run(np.array([2**63 * last], "u8"), "sum", np.array([2.0**63]))

    yield "short", lambda: run(shard(expected, 1)[:, last:], 1)
    yield "narrow", lambda: run(shard(expected, 1)[last:], 1)
    yield "not a replica", lambda: run(expected[last:], None)
    yield "bad axis", lambda: run(expected, "mean" if last else None)
    yield "bad option", lambda: run(expected, None, **({"atoll": 1} if last else {}))
    yield "bad tolerance", lambda: run(expected, "sum", atol=-1 if last else 1)
    yield "own error", lambda: run(Raising(KeyError("layer 3")) if last else expected, None)
    yield "unpicklable", lambda: run(Raising(UnpicklableError(1, 2)) if last else expected, None)
    yield "late error", lambda: moved_meanwhile(None)
    yield "error in a sum", lambda: moved_meanwhile("sum")
    yield "other axis", lambda: run(expected, "sum" if last else None)
    yield "other tolerance", lambda: run(expected, None, atol=float(last))
    yield (
        "views dropped",
        lambda: [
            grown_after(lambda t: run(t, None, atol=-1 if last else 1), expected),
            grown_after(lambda t: moved_meanwhile(0, t), shard(expected, 0)),
            grown_after(lambda t: moved_meanwhile(None, t), expected),
            grown_after(lambda t: moved_meanwhile("sum", t), expected),
        ],
    )
    yield "after the errors", lambda: run(shard(expected, 0), 0)


def outcome(case):
    try:
        return case()
    except Exception as error:
        return type(error).__name__, str(error), getattr(error, "__notes__", [])


def main(backend, folder):
    if backend == "mpi":
        from mpi4py import MPI

        group = MPI.COMM_WORLD
        rank, size = group.rank, group.size
        subgroup = group.Split(rank >= size // 2)
    else:
        import torch.distributed as dist

        dist.init_process_group(backend, timeout=datetime.timedelta(seconds=60))
        group, rank, size = None, dist.get_rank(), dist.get_world_size()
        subgroup = dist.new_group(list(range(size // 2, size)))
    device = "cuda" if backend == "nccl" else "cpu"
    outcomes = {name: outcome(case) for name, case in cases(rank, size, group, device, folder)}
    outcomes["device"] = device
    if rank >= size // 2:
        total = np.full(3, float(sum(range(size // 2, size))))
        own = np.full(3, float(rank))
        outcomes["subgroup"] = ts.compare_sharded(own, total, axis="sum", group=subgroup)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(outcomes))
    if backend != "mpi":
        # Torch 2.4 can deadlock if a group ends while its own thread frees a collective's
        # tensors. A barrier holds the collectives before it, so these must outlive the groups.
        barriers = [dist.barrier(subgroup, async_op=True)] if rank >= size // 2 else []
        barriers.append(dist.barrier(async_op=True))
        for barrier in barriers:
            barrier.wait()
        dist.destroy_process_group()
        del subgroup


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
