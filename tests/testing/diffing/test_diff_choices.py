"""What rounded scores choose may differ in a correct engine: experts, and the keys to attend to."""

import ml_dtypes
import numpy as np
import pytest

from tenspan.testing import diff

HIDDEN = np.random.default_rng(0).standard_normal((24, 64)).astype(np.float32)
RANKED = np.argsort(HIDDEN)
WEIGHTS = np.full((24, 2), 0.5, np.float32)


def verdict(pairs):
    """Of dumps that start with a rounded tensor."""
    pairs = {"embed": (HIDDEN, HIDDEN)} | pairs
    expected, actual = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    rounded = {
        n: t.astype(ml_dtypes.bfloat16) if t.dtype.kind == "f" else t for n, t in actual.items()
    }
    return diff(expected, rounded).verdict


def changed(t, place, value):
    t = t.copy()
    t[place] = value
    return t


@pytest.mark.parametrize(
    ("name", "expected"), [("attn.indexer", "inconclusive"), ("attn.positions", "fail")]
)
def test_long_rows_of_integers_or_flags_may_differ_only_in_an_indexer(name, expected):
    swapped = changed(RANKED, (3, slice(2)), RANKED[3, 1::-1])
    assert verdict({name: (RANKED, swapped)}) == expected
    assert verdict({name: (RANKED < 8, changed(RANKED < 8, 3, RANKED[4] < 8))}) == expected


def test_one_tokens_weight_of_an_expert_may_jump_but_not_every_tokens():
    one, every = (changed(WEIGHTS, (rows, 1), 1.0) for rows in (5, slice(None)))
    assert verdict({"mlp.router:1": (WEIGHTS, one)}) == "inconclusive"
    assert verdict({"mlp.router:1": (WEIGHTS, every)}) == "fail"


@pytest.mark.parametrize(("expert", "expected"), [(0, "fail"), (7, "inconclusive")])
def test_a_row_of_the_experts_may_be_anything_only_if_a_choice_differs(expert, expected):
    chosen = np.tile([0, 1], (24, 1))
    router = chosen, changed(chosen, (5, 0), expert)
    experts = HIDDEN, changed(HIDDEN, 5, 2 * HIDDEN[5])
    assert verdict({"mlp.router:2": router, "mlp.experts": experts}) == expected


@pytest.mark.parametrize(
    ("name", "expected", "actual"),
    [
        ("mlp.gate:2", [0, 2], [2, 0]),
        ("mlp.router:2", [0, 2], [2, 5]),
        ("mlp.router:1", [0.5, 1.0], [1.0, 1.0]),
        ("mlp.router", np.eye(128)[5], np.eye(128)[6]),
    ],
)
def test_the_one_token_of_a_decode_step_may_have_other_experts(name, expected, actual):
    assert verdict({name: (np.array([expected]), np.array([actual]))}) == "inconclusive"


def test_two_rows_that_are_sorted_by_expert_may_look_shifted():
    rows = {"mlp.input_linear": (HIDDEN[:2], HIDDEN[1:3])}
    assert verdict({"mlp.router": (WEIGHTS, WEIGHTS)} | rows) == "inconclusive"
    assert verdict(rows) == "fail"
