"""`compare_sharded` on real ranks, against `compare` on the whole tensor."""

import json
import pickle

import numpy as np
import pytest

import tenspan as ts
from tests.support import rank_cases
from tests.support.launchers import launch, mpiexec, torchrun
from tests.support.rank_cases import OPTIONS, addend, faulty, reference, replica, spoilt_sum

LAUNCHES = [
    *(pytest.param(("gloo", n), id=f"gloo-{n}") for n in (1, 2, 4)),
    *(pytest.param(("mpi", n), id=f"mpi-{n}", marks=pytest.mark.heavy) for n in (1, 2, 4)),
    pytest.param(("nccl", 1), id="nccl-1", marks=pytest.mark.gpu),
]
ROUNDED_METRICS = ("rel_l2", "cosine", "passing_atol")


@pytest.fixture(scope="module", params=LAUNCHES)
def ranks(request, tmp_path_factory):
    """Each rank's outcomes, by case."""
    backend, size = request.param
    folder = tmp_path_factory.mktemp(backend)
    launch((mpiexec if backend == "mpi" else torchrun)(size), rank_cases.__file__, backend, folder)
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(size)]


def agreed(ranks, case):
    results = [outcomes[case] for outcomes in ranks]
    assert all(isinstance(result, ts.ShardedComparison) for result in results), results
    assert len({json.dumps(result.to_dict(), allow_nan=False) for result in results}) == 1
    assert len(results[0].by_rank) == len(ranks)
    return results[0]


def whole(ranks, actual, expected, **options):
    """`compare`, by the kernels that the ranks used."""
    return ts.compare(ts.asarray(actual, device=ranks[0]["device"]), expected, **options)


def assert_same(result, unsharded):
    ours = result.to_dict()
    for name, value in unsharded.to_dict().items():
        is_rounded = name in ROUNDED_METRICS and value is not None
        assert ours[name] == (pytest.approx(value, rel=1e-6) if is_rounded else value), name


def test_uneven_shards_give_the_metrics_of_the_whole(ranks):
    for axis in (0, 1, -1):
        result = agreed(ranks, f"axis {axis}")
        assert result.mismatches > 20
        assert_same(result, whole(ranks, faulty(), reference(), **OPTIONS))
        shards = (np.array_split(t, len(ranks), axis) for t in (faulty(), reference()))
        for own, actual, expected in zip(result.by_rank, *shards, strict=True):
            assert_same(own, whole(ranks, actual, expected, **OPTIONS))


def test_empty_shards_pass_but_an_empty_whole_does_not(ranks):
    result, holder = agreed(ranks, "empty shards"), len(ranks) // 2
    assert_same(result, whole(ranks, faulty(), reference(), **OPTIONS))
    assert [own.ok for own in result.by_rank] == [rank != holder for rank in range(len(ranks))]
    assert f"on 1 of {len(ranks)} ranks: rank {holder}: {result.mismatches}" in str(result)
    assert not agreed(ranks, "nothing")
    assert agreed(ranks, "nothing allowed")


def test_options_and_default_tolerances_are_those_of_compare(ranks):
    assert_same(agreed(ranks, "equal_nan"), whole(ranks, faulty(), faulty(), equal_nan=True))
    assert_same(
        agreed(ranks, "mapped"), whole(ranks, ts.asarray(reference(), "bfloat16"), reference())
    )


def test_tiny_values_fail_as_they_do_in_compare(ranks):
    for case in ("tiny replicas", "tiny sum"):
        assert str(agreed(ranks, case)).startswith("FAIL: the values disagree")
    shards = agreed(ranks, "tiny shards")
    assert not shards
    assert [own.ok for own in shards.by_rank] == [True] * (len(ranks) - 1) + [False]
    assert all([result := agreed(ranks, "one tiny shard"), *result.by_rank])


def test_replicas_are_judged_by_the_worst(ranks):
    result = agreed(ranks, "replicas")
    assert_same(result, whole(ranks, replica(min(len(ranks) - 1, 2)), reference()))
    assert [own.mismatches for own in result.by_rank] == list(range(len(ranks)))


def test_partial_sums_are_judged_by_their_total(ranks):
    for dtype in ("float32", "int64", "complex64"):
        total = sum(addend(rank, dtype) for rank in range(len(ranks)))
        result = agreed(ranks, f"sum {dtype}")
        assert result.mismatches == 13
        assert_same(result, whole(ranks, total, spoilt_sum(len(ranks), dtype)))
    assert agreed(ranks, "sum of scalars")


def test_an_integer_total_is_not_cast_to_the_dtype_of_the_reference(ranks):
    assert agreed(ranks, "sum past int8")
    assert agreed(ranks, "sum past int64")
    assert agreed(ranks, "sum past the reference").max_abs_error == 256 * len(ranks)
    assert agreed(ranks, "sum beside a bool").max_abs_error == 2 * len(ranks) - 1


def test_a_subgroup_compares_alone(ranks):
    assert agreed(ranks[len(ranks) // 2 :], "subgroup")


def test_shards_that_do_not_add_up_are_refused_on_every_rank(ranks):
    refusals = {"short": "do not add up", "narrow": "do not add up", "not a replica": "whole shape"}
    if len(ranks) > 1:
        refusals |= {"other axis": "disagree on axis", "other tolerance": "disagree on tolerance"}
    for outcomes in ranks:
        for case, words in refusals.items():
            assert outcomes[case][0] == "ValueError"
            assert words in outcomes[case][1]


def test_one_ranks_exception_is_raised_on_all(ranks):
    errors = {
        "bad axis": ("ValueError", "'mean'"),
        "bad option": ("TypeError", "'atoll'"),
        "bad tolerance": ("ValueError", "atol is -1"),
        "own error": ("KeyError", "layer 3"),
        "late error": ("BufferError", "moved"),
        "error in a sum": ("BufferError", "moved"),
    }
    for outcomes in ranks:
        stand_in = "UnpicklableError" if outcomes is ranks[-1] else "RuntimeError"
        for case, (kind, words) in (errors | {"unpicklable": (stand_in, "1 and 2")}).items():
            name, text, notes = outcomes[case]
            assert (name, notes) == (kind, [f"raised on rank {len(ranks) - 1} of {len(ranks)}"])
            assert words in text
    assert agreed(ranks, "after the errors")


def test_an_error_holds_no_view_of_the_shard(ranks):
    errors = ["ValueError", "BufferError", "BufferError", "BufferError"]
    for outcomes in ranks:
        assert outcomes["views dropped"] == [(1 << 16, name) for name in errors]


def test_a_missing_group_is_named():
    with pytest.raises(ValueError, match="init_process_group"):
        ts.compare_sharded([1], [1], axis=0)
    with pytest.raises(TypeError, match="not str"):
        ts.compare_sharded([1], [1], axis=0, group="world")
