"""The page stays small, and shows the failures first."""

import re

import numpy as np
import pytest

from tenspan import testing as tt

LIMIT = 5_000_000


def runs(requests, steps, wrong, prompt=20):
    golden = tt.Run({request: [1] * prompt for request in requests}, max_new_tokens=steps)
    run = golden.blank()
    for request in requests:
        log_probs = np.full(steps, -1, "f4")
        golden.add(request, [2] * steps, log_probs=log_probs)
        log_probs[steps // 2] -= 5 * (request in wrong)
        run.add(request, [2] * steps, log_probs=log_probs)
    return golden, run


def titles(page):
    return re.findall(r"<h3[^>]*>(.*?)</h3>", page)


def test_failing_outputs_come_first():
    page = tt.verify(*runs(range(1000), 32, {500, 999}), "bf16").to_html()
    assert len(page.encode()) < LIMIT
    assert titles(page)[:3] == ["request 500: fails", "request 999: fails", "request 0"]
    assert f"no room for {1000 - len(titles(page))} more, of which none failed" in page


def test_every_one_of_many_failures_is_named():
    requests = range(8000)
    page = tt.verify(*runs(requests, 4, requests), "bf16").to_html()
    assert len(page.encode()) < LIMIT
    assert set(re.findall(r"request (\d+), step 2", page)) == set(map(str, requests))


@pytest.mark.parametrize(("count", "steps"), [(1, 30_000), (3000, 2)])
def test_long_text_does_not_swell_the_page(count, steps):
    requests = {f"{n}{'&' * 300}": None for n in range(count)}
    pair = runs(requests, steps, requests, prompt=steps)
    page = tt.verify(*pair, "bf16", tokenizer=lambda _: '\U000e0001"' * 500).to_html()
    assert len(page.encode()) < LIMIT
    assert re.search(f'step shade4" title="step {steps // 2}:', page)


def test_the_beams_of_a_request_share_one_prompt():
    golden = tt.Run([[1] * 5])
    for beam in range(3):
        golden.add(0, [beam], beam=beam)
    assert tt.verify(golden, golden).to_html().count('class="cell prompt') == 5
