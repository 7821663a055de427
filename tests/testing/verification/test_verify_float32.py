"""The ways in which correct float32 engines differ, beside faults that are hardly larger."""

import copy

import numpy as np
import pytest

from tenspan import testing as tt
from tests.support.common import needs
from tests.support.engine import PROMPTS, generate, reference

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("field", ["log_probs", "top_log_probs"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"], ids=["calibrated", "fixed limits"])
def test_a_float32_softmax_may_sum_in_one_variable(field, precision):
    torch, model = needs("torch"), reference(vocab_size=100_000, initializer_range=0.25)
    rows = generate(model, ["logits"], prompts=PROMPTS[:3], steps=8)
    golden = tt.score(model, rows, precisions=[precision]).compact()
    for scale, verdict in ((1.0, "pass"), (0.999, "fail")):
        run = rows.blank()
        for request in run.prompts:
            logits = scale * rows[request].logits.to_numpy()
            logits -= logits.max(1, keepdims=True)
            totals = np.cumsum(np.exp(-np.sort(-logits)), 1, np.float32)[:, -1:]
            values, tokens = (a.tolist() for a in torch.tensor(logits - np.log(totals)).topk(3))
            best = [each[0] for each in values]
            given = {
                "log_probs": {"log_probs": best, "cum_log_prob": sum(best)},
                "top_log_probs": {"top_log_probs": list(map(dict, map(zip, tokens, values)))},
            }
            run.add(request, rows[request].tokens, **given[field])
        assert tt.verify(golden, run, "fp32").verdict == verdict


def test_a_long_float32_sum_may_not_leave_out_a_token():
    model = reference(vocab_size=100_000, initializer_range=0.25)
    golden = tt.record(model, [[5, 6, 7]], max_new_tokens=300, ignore_eos=True, precisions=["fp32"])
    tokens, values = golden[0].tokens, golden[0].log_probs.tolist()
    for total, fails in ((sum(values), False), (sum(values) + 1, True)):
        for given in ({"log_probs": values}, {}):
            (run := golden.blank()).add(0, tokens, cum_log_prob=total, **given)
            assert ("cum_log_prob is" in str(tt.verify(golden, run, "fp32").failures)) == fails


def test_a_float32_engine_may_have_more_exact_rotary_angles():
    torch, model = needs("torch"), reference(max_position_embeddings=4096)
    exact, prompt = copy.deepcopy(model), np.random.default_rng(0).integers(3, 300, 4000).tolist()
    frequencies = model.model.rotary_emb.inv_freq.double().repeat(2)

    def rotations(x, position_ids):
        angles = position_ids[..., None] * frequencies
        return torch.cos(angles).float(), torch.sin(angles).float()

    exact.model.rotary_emb.forward = rotations
    run = generate(exact, prompts=[prompt])
    report = tt.verify(tt.score(model, run, precisions=["fp32"]), run, "fp32")
    assert not report.failures
    assert report.noise_ratio < 2
