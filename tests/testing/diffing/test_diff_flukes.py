"""A port that exceeds a baseline in a few rows, which may be a fault or bad luck."""

import numpy as np
import pytest

from tenspan.testing import diff
from tests.support.diffs import normal

NOISE = 0.02


def against_baseline(factors, rows=16, calls=1, **options):
    """`factors` gives some tensors' errors as multiples of the baseline's, for each row."""
    names = [f"h.{n}" + f"#{call + 1}" * bool(call) for call in range(calls) for n in range(4)]
    expected = {name: normal(rows, 256, seed=n) for n, name in enumerate(names)}
    errors = {name: NOISE * normal(rows, 256, seed=100 + n) for n, name in enumerate(names)}
    port = {
        name: expected[name] + np.float32(factors.get(name, 1)).reshape(-1, 1) * errors[name]
        for name in names
    }
    return diff(expected, port, baseline={n: expected[n] - errors[n] for n in names}, **options)


def one_row(factor):
    return [factor, *[1] * 15]


@pytest.mark.parametrize(
    ("factors", "verdict"),
    [(one_row(3), "pass"), (one_row(7), "inconclusive"), (one_row(15), "fail"), (2.5, "fail")],
)
def test_one_row_that_is_a_little_beyond_the_limits_is_no_sure_fault(factors, verdict):
    found = against_baseline({"h.2": factors})
    assert found.verdict == verdict
    assert (found.suspect or found.first_bad) == (None if found.ok else "h.2")
    assert ("tenspan replay" in str(found)) == (verdict == "inconclusive")


def test_a_first_tensor_has_no_earlier_rounding_to_amplify():
    assert against_baseline({"h.0": one_row(7)}).first_bad == "h.0"


def test_an_unrelated_row_fails_however_far_the_limits_reach():
    assert against_baseline({"h.2": one_row(50)}, slack=5).first_bad == "h.2"


@pytest.mark.parametrize(
    ("names", "calls", "bad"),
    [
        (["h.2", "h.2#3"], 4, []),
        (["h.2#2", "h.2#3", "h.2#4"], 4, ["h.2#2", "h.2#3", "h.2#4"]),
        (["h.2#2", "h.2#3", "h.2#4"], 20, []),
    ],
)
def test_a_module_that_is_off_in_many_decode_steps_fails(names, calls, bad):
    found = against_baseline(dict.fromkeys(names, 5), rows=1, calls=calls)
    assert (found.ok, found.bad) == (False, bad)


def test_bad_luck_before_a_fault_is_not_named_in_its_place():
    found = against_baseline({"h.1": one_row(7), "h.3": 40})
    assert found.bad == ["h.3"]
    assert found.tensor("h.1").verdict == "inconclusive"


@pytest.mark.parametrize(("later", "verdict"), [(5, "inconclusive"), (40, "fail")])
def test_an_unlucky_row_may_be_handed_on_to_the_others(later, verdict):
    assert against_baseline({"h.1": one_row(7), "h.2": later}).verdict == verdict


@pytest.mark.parametrize("shape", [(1, 12, 1, 256), (1, 1, 12, 256), (12, 256)])
def test_the_heads_or_copies_of_one_token_are_no_steady_median(shape):
    def dump(seed, factor):
        rows = 12 if len(shape) > 2 else 1
        last = normal(rows, 256) + factor * NOISE * normal(rows, 256, seed=seed)
        first = normal(16, 256) + bool(factor) * NOISE * normal(16, 256, seed=seed)
        return {"first": first, "last": np.broadcast_to(last, (12, 256)).reshape(shape)}

    assert diff(dump(0, 0), dump(1, 3.5), baseline=dump(2, 1)).verdict == "inconclusive"


def test_float32_in_another_order_passes_beside_an_exact_baseline():
    rows, weights = normal(16, 4096), normal(4096, 64, seed=1)
    expected, other = rows @ weights, np.cumsum(rows[:, :, None] * weights, 1)[:, -1]
    assert diff(expected, other, baseline=expected)


def with_experts(rerouted=(), dead=()):
    """Errors of rounding, with another expert for some tokens and a dead one for others."""
    seed = 1 + len(rerouted) + len(dead)
    choices, mixed = np.tile(np.int64([0, 1]), (32, 1)), normal(32, 64)
    rounded = mixed + 0.004 * normal(32, 64, seed=seed)
    return {
        "attn": rounded,
        "mlp.gate": np.where(np.isin(range(32), rerouted)[:, None], choices + 2, choices),
        "mlp.experts": np.where(np.isin(range(32), rerouted)[:, None], -rounded, rounded)
        * np.where(np.isin(range(32), dead), np.float32(0.6), 1)[:, None],
    }


EXACT = with_experts() | dict.fromkeys(["attn", "mlp.experts"], normal(32, 64))


def test_a_token_that_only_the_port_sends_to_another_expert_is_no_sure_fault():
    assert diff(EXACT, with_experts([3]), baseline=with_experts()).verdict == "inconclusive"
    assert diff(EXACT, with_experts(range(30)), baseline=with_experts()).first_bad == "mlp.gate"


def test_a_token_that_the_baseline_sends_to_another_expert_excuses_no_other_row():
    assert diff(EXACT, with_experts(), baseline=with_experts([3]))
    found = diff(EXACT, with_experts(dead=range(8, 18)), baseline=with_experts([3]))
    assert found.tensor("mlp.experts").problem.startswith("10 of its rows are over")


def test_a_token_that_the_baseline_reroutes_hides_no_small_scale():
    port = with_experts()
    port["mlp.experts"] = np.float32(1.015) * port["mlp.experts"]
    assert diff(EXACT, port, baseline=with_experts([3])).first_bad == "mlp.experts"


@pytest.mark.parametrize(
    ("factor", "verdict"), [(1.5, "pass"), (2.5, "inconclusive"), (3.5, "fail")]
)
def test_noisy_rows_of_a_baseline_do_not_pass_a_port_that_is_off_in_most_rows(factor, verdict):
    expected, noise = normal(32, 256), NOISE * normal(32, 256, seed=1)
    baseline = expected + np.float32([5] * 4 + [1] * 28)[:, None] * noise
    assert diff(expected, expected + factor * noise, baseline=baseline).verdict == verdict


def test_a_baseline_may_reroute_the_only_token_of_a_decode_step():
    expected, port, baseline = (
        {name: rows[:1] for name, rows in dump.items() if name != "mlp.gate"}
        for dump in (EXACT, with_experts(), with_experts([0]))
    )
    assert "sets no limits for mlp.experts" in str(diff(expected, port, baseline=baseline))


def test_a_near_tie_among_the_weights_of_the_experts_is_no_sure_fault():
    weights = np.linspace(0.129, 0.121, 8, dtype="f")[None]
    flat = np.full_like(weights, 0.125)
    port, baseline = (with_experts() | {"weights": w} for w in (flat, 1.015 * weights))
    found = diff(EXACT | {"weights": weights}, port, baseline=baseline)
    assert (found.verdict, found.tensor("weights").exceeded) == ("inconclusive", ())


def test_a_row_of_zeros_does_not_pass_beside_a_baseline_that_is_noisy_in_all_rows():
    expected = normal(64, 256)
    baseline = expected + np.linspace(0.1, 0.3, 64, dtype="f")[:, None] * normal(64, 256, seed=1)
    port = baseline * (np.arange(64) > 0)[:, None]
    assert diff(expected, baseline.copy(), baseline=baseline)
    assert diff(expected, port, baseline=baseline).verdict == "inconclusive"


def test_the_weights_of_the_experts_are_too_few_for_a_sure_fault():
    def dump(factor):
        return with_experts() | {"weights": normal(32, 2) + factor * 1e-3 * normal(32, 2, seed=1)}

    expected = EXACT | {"weights": normal(32, 2)}
    assert diff(expected, dump(5), baseline=dump(1)).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        ([5], [4], "inconclusive"),
        ([4], [5], "pass"),
        ([*range(19), 77], range(20), "inconclusive"),
        (range(50, 70), range(20), "fail"),
        ([19, *range(19)], [*range(19), 77], "inconclusive"),
    ],
)
def test_a_token_that_rounded_logits_chose_is_no_sure_fault(ours, theirs, verdict):
    def dump(seed, tokens):
        rows = len(ours), 256
        logits = normal(*rows) + bool(seed) * NOISE * normal(*rows, seed=seed)
        return {"logits": logits, "tokens": np.int64(tokens)}

    expected = dump(0, [4] if len(ours) == 1 else range(20))
    assert diff(expected, dump(1, ours), baseline=dump(2, theirs)).verdict == verdict


def test_long_rows_of_ids_are_not_judged_as_magnitudes():
    def dump(seed, ids):
        return {
            "logits": normal(4, 256) + bool(seed) * NOISE * normal(4, 256, seed=seed),
            "ids": ids,
        }

    ids = np.arange(1000, 1080).reshape(2, 40)
    other = np.where(ids == 1005, 7, ids)
    for ours, theirs in ((ids + 1, other), (other, ids)):
        assert diff(dump(0, ids), dump(1, ours), baseline=dump(2, theirs)).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("rows", "factor", "verdict"), [(1, 5, "inconclusive"), (1, 8, "fail"), (16, 2.5, "fail")]
)
def test_logits_alone_may_be_unlucky_too(rows, factor, verdict):
    expected, noise = normal(rows, 2000), NOISE * normal(rows, 2000, seed=1)
    assert diff(expected, expected + factor * noise, baseline=expected - noise).verdict == verdict
