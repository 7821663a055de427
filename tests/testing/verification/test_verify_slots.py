"""A search that leaves its KV cache in the old order, checked one request at a time."""

import functools

import numpy as np
import pytest

from tenspan import testing as tt
from tests.support.common import needs
from tests.support.engine import VOCABULARY, narrow, reference

pytestmark = pytest.mark.heavy

WIDTH, STEPS = 3, 8
PROMPTS = np.random.default_rng(0).integers(3, VOCABULARY, (12, 12)).tolist()


def search(prompt, reorders):
    """Each slot keeps the tokens that it was fed, as a cache does."""
    torch = needs("torch")
    beams, slots = [([], [])], [prompt] * WIDTH
    for _ in range(STEPS):
        with torch.no_grad():
            rows = narrow()(torch.tensor(slots)).logits[:, -1].float().log_softmax(-1)
        candidates = []
        for parent, (tokens, entries) in enumerate(beams):
            values, ids = rows[parent].topk(10)
            top = dict(zip(ids.tolist(), values.tolist(), strict=True))
            candidates += [(parent, [*tokens, token], [*entries, top]) for token in top]
        candidates.sort(key=lambda c: -sum(top[t] for t, top in zip(*c[1:], strict=True)))
        kept = candidates[:WIDTH]
        beams = [each[1:] for each in kept]
        slots = [slots[p if reorders else n] + new[-1:] for n, (p, new, _) in enumerate(kept)]
    return beams


@functools.cache
def golden_of(*numbers):
    options = {"max_new_tokens": STEPS, "beam_width": WIDTH, "ignore_eos": True}
    return tt.record(reference(), [PROMPTS[n] for n in numbers], precisions="bf16", **options)


def report_of(numbers, reorders, sequences):
    golden = golden_of(*numbers)
    run = golden.blank()
    for request, prompt in golden.prompts.items():
        for beam, (tokens, entries) in enumerate(search(prompt, reorders)[:sequences]):
            run.add(request, tokens, beam=beam, top_log_probs=entries)
    return tt.verify(golden, run, "bf16", sequences=sequences)


@pytest.mark.parametrize("sequences", [1, WIDTH])
def test_no_request_passes_once_such_a_cache_has_changed_its_beams(sequences):
    reports = [report_of([n], False, sequences) for n in range(len(PROMPTS))]
    assert not any(report and report.divergences for report in reports)
    if sequences == 1:  # All the beams of a request nearly always show the wrong values.
        assert any("change its slot" in doubt for report in reports for doubt in report.doubts)


@pytest.mark.parametrize("sequences", [1, WIDTH])
def test_a_search_that_reorders_its_cache_passes(sequences):
    report = report_of(range(len(PROMPTS)), True, sequences)
    report.check()
    assert not any("follow its beams" in name for name in report.blind_to)
    assert any("only some moves" in name for name in report.blind_to) == bool(report.divergences)
