"""A beam's `cum_log_prob`, against its own values and with a forced first token."""

import numpy as np
import pytest

from tenspan import testing as tt
from tests.support.runs import (
    PROMPTS,
    kinds,
    log_softmax,
)
from tests.support.searches import ENDS, STEPS, noisy, search, searched


@pytest.mark.parametrize(("error", "found"), [(0, set()), (30, {"log_probs"})])
def test_a_diverging_beams_sum_must_follow_from_its_logits(error, found):
    golden, own = searched(), searched(model=noisy(1, 0.05))
    run, known = own.blank(), [output.tokens for output in golden.outputs.values()]
    assert any(output.tokens not in known for output in own.outputs.values())
    for (request, beam), output in own.outputs.items():
        total = output.cum_log_prob - error * (output.tokens not in known)
        run.add(request, output.tokens, beam=beam, logits=output.logits, cum_log_prob=total)
    assert kinds(tt.verify(golden, run, "w8a8")) == found


def forced_search(seed, *, counts_first, keep=("log_probs",), drops_ends=False):
    """A search that must start with token 9, and whose sums count any end token."""
    model = noisy(seed, 0.05)
    run = tt.Run(PROMPTS, max_new_tokens=STEPS + 1, end_id=ENDS, length_penalty=0)
    for request, prompt in run.prompts.items():
        for beam, rest in enumerate(search([*prompt, 9], model, ends=ENDS)):
            tokens = [9, *rest]
            rows = log_softmax(model(prompt + tokens[:-1])[len(prompt) - 1 :])
            own = rows[range(len(tokens)), tokens]
            best = [{int(t): row[t] for t in np.argsort(-row)[:8]} for row in rows]
            count = len(tokens) - (drops_ends and tokens[-1] in ENDS)
            values = {
                "log_probs": own[:count],
                "top_log_probs": best[:count],
                "logits": rows[:count],
            }
            kept = {name: values[name] for name in keep}
            total = own[1 - counts_first :].sum()
            run.add(request, tokens[:count], beam=beam, cum_log_prob=total, **kept)
    return run


@pytest.mark.parametrize("counts_first", [False, True])
@pytest.mark.parametrize("drops_ends", [False, True])
@pytest.mark.parametrize("field", ["log_probs", "logits", "top_log_probs"])
def test_the_sums_of_beams_may_count_a_forced_token_or_not(field, counts_first, drops_ends):
    golden = forced_search(0, counts_first=True, keep=("log_probs", "logits"))
    golden.meta["forced_tokens"] = [9]
    for seed in range(1, 4):
        run = forced_search(seed, counts_first=counts_first, keep=[field], drops_ends=drops_ends)
        assert not tt.verify(golden, run, "w8a8").failures


@pytest.mark.parametrize(("counts_first", "found"), [(False, set()), (True, {"log_probs"})])
def test_an_engines_own_golden_shows_that_its_sums_leave_out_the_first_token(counts_first, found):
    golden = forced_search(0, counts_first=counts_first)
    report = tt.verify(golden, forced_search(1, counts_first=False), "w8a8")
    assert (kinds(report), bool(report.divergences)) == (found, True)


@pytest.mark.parametrize(
    ("sums", "verdict"),
    [((-2, -2.05), "inconclusive"), ((-2.06, -2.05), "pass"), (None, "inconclusive")],
)
def test_beams_without_end_tokens_may_change_places_only_if_their_sums_do(sums, verdict):
    def run(sums, places):
        made = tt.Run(PROMPTS[:1], length_penalty=0)
        for tokens, total, beam in zip(([1, 2], [1, 3, 4]), sums or (0, 0), places, strict=True):
            made.add(0, tokens, beam=beam, cum_log_prob=total or None)
        made.add(0, [1, 5, 6, 7], beam=2, cum_log_prob=-9 if sums else None)
        return made

    golden = run(sums and (-2, -2.05), (0, 1))
    assert tt.verify(golden, run(sums, (1, 0)), "bf16").verdict == verdict


def with_values(**values):
    run = tt.Run(PROMPTS[:1], max_new_tokens=3)
    run.add(0, [1, 2, 3], **values)
    return run


@pytest.mark.parametrize(("total", "found"), [(-1.5, set()), (-3.9, {"log_probs"})])
def test_a_lone_sum_is_judged_by_the_goldens_log_probs(total, found):
    report = tt.verify(with_values(log_probs=[-0.5] * 3), with_values(cum_log_prob=total))
    assert kinds(report) == found


def test_a_pass_names_the_values_that_only_one_side_holds():
    assert "not compared: cum_log_prob" in str(
        tt.verify(with_values(), with_values(cum_log_prob=-1))
    )
    assert "holds no log-probs" in str(tt.verify(with_values(log_probs=[-0.5] * 3), with_values()))
