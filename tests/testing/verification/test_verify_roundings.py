"""Engines that subtract a rounded denominator from their logits, as mlx-lm does."""

import copy
import functools

import numpy as np
import pytest

from tenspan import testing as tt
from tests.support.common import needs
from tests.support.engine import DTYPES, generate, in_dtype, next_position, reference
from tests.support.runs import sampler

pytestmark = pytest.mark.heavy

PROMPTS = np.random.default_rng(0).integers(3, 300, (12, 12)).tolist()


@functools.cache
def confident():
    """Its logits are as large as a trained model's, and its best token is often nearly certain."""
    model = copy.deepcopy(reference(initializer_range=0.02))
    model.lm_head.weight.data *= 40
    return model


@functools.cache
def scored(precision, inputs=None, temperature=0.0, top_p=1.0):
    options = {"inputs": inputs} if inputs else {}
    if temperature:
        stated = {"temperature": temperature, "top_p": top_p}
        options |= {"choose": sampler(0, **stated), **stated}
    engine = in_dtype(confident(), DTYPES[precision])
    whole = generate(engine, ["logits"], prompts=PROMPTS, **options)
    return tt.score(confident(), whole, precisions=[precision]).compact(), whole


def reported(whole, precision, field, denominator=None, lift=0, printed=None):
    torch = needs("torch")
    run, dtype = whole.blank(), getattr(torch, DTYPES[precision])
    for (request, _), output in whole.outputs.items():
        logits = torch.tensor(output.logits.to_numpy()) + lift
        subtracted = denominator(logits) if denominator else logits.logsumexp(-1, True)
        log_probs = (logits.to(dtype) - subtracted.to(dtype)).float()
        if printed:
            log_probs.apply_(lambda value: float(format(value, printed)))
        values, tokens = (part.tolist() for part in log_probs.topk(10))
        fields = {
            "top_log_probs": [
                dict(zip(*row, strict=True)) for row in zip(tokens, values, strict=True)
            ],
            "log_probs": log_probs[range(len(logits)), output.tokens].tolist(),
        }
        run.add(request, output.tokens, **{field: fields[field]})
    return run


def verified(precision, field, denominator=None, **options):
    golden, whole = scored(precision, **options)
    return tt.verify(golden, reported(whole, precision, field, denominator), precision)


@pytest.mark.parametrize("field", ["top_log_probs", "log_probs"])
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
def test_a_rounded_denominator_is_no_fault(precision, field):
    assert verified(precision, field).failures == []


@pytest.mark.parametrize("field", ["top_log_probs", "log_probs"])
@pytest.mark.parametrize(
    ("precision", "printed"), [("bf16", ".3f"), ("bf16", ".4f"), ("fp16", ".4f"), ("fp16", "g")]
)
def test_nor_is_one_whose_results_are_printed_with_few_digits(precision, printed, field):
    golden, whole = scored(precision)
    run = reported(whole, precision, field, printed=printed)
    assert tt.verify(golden, run, precision).failures == []


@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_it_does_not_fail_a_sampler(top_p):
    assert verified("bf16", "top_log_probs", temperature=1.0, top_p=top_p).failures == []


def test_a_lone_entry_that_it_rounds_to_zero_is_no_softmax_of_one_token():
    def model(tokens):
        logits = np.zeros((len(tokens), 8), np.float32)
        logits[:, :2] = 20, 16  # The best token has 98%.
        return logits

    run = tt.Run([[1, 2]], max_new_tokens=8, ignore_eos=True)
    run.add(0, [0] * 8, top_log_probs=[{0: 0.0}] * 8)
    assert tt.verify(tt.score(model, run), run, "bf16").failures == []


def test_an_engine_with_huge_logits_agrees_with_itself():
    run = reported(scored("fp16")[1], "fp16", "top_log_probs", lift=1500)
    rows = [row for output in run.outputs.values() for row in output.top_log_probs]
    assert max(np.exp(list(row.values())).sum() for row in rows) > 1.3
    assert tt.verify(run, run, "fp16").failures == []


def test_it_does_not_hide_a_fault():
    assert verified("fp16", "top_log_probs", inputs=next_position).verdict == "fail"


def test_logits_less_their_best_are_still_not_normalised():
    report = verified("bf16", "top_log_probs", lambda logits: logits.amax(-1, True))
    assert "not normalised" in str(report)
    assert report.verdict == "fail"
