"""Requests that rounding changes in jumps, which neither twin may have at the engine's step."""

import pytest

from tenspan import testing as tt
from tests.support.common import needs
from tests.support.engine import PROMPTS, generate, in_dtype, reference

pytestmark = pytest.mark.heavy

REPEATED = [5, 9] * 6


def verdict(policy, prompts, is_hit, size):
    """The engine is right, but for one step of some requests."""
    dtype = {"bf16": "bfloat16", "fp32": "float32"}[policy]
    torch = needs("torch")
    error = torch.randn(300, generator=torch.Generator().manual_seed(0))

    def process(row, seen):
        prompt = next(each for each in prompts if seen[: len(each)] == each)
        return row + size * error * (is_hit(prompt) and len(seen) == len(prompt) + 3)

    run = generate(in_dtype(reference(), dtype), prompts=prompts, process=process)
    return tt.verify(tt.score(reference(), run, precisions=[policy]), run, policy).verdict


@pytest.mark.parametrize(
    ("policy", "hit", "size", "expected"),
    [
        ("bf16", [REPEATED], 0, "pass"),
        ("bf16", [REPEATED], 1.5, "inconclusive"),
        ("bf16", [REPEATED], 30, "fail"),
        ("bf16", [PROMPTS[1]], 1.5, "fail"),
        ("bf16", [REPEATED, PROMPTS[1]], 1.5, "fail"),
        ("fp32", [REPEATED], 0.01, "fail"),
    ],
)
def test_only_a_jump_in_a_repetitive_prompt_is_inconclusive(policy, hit, size, expected):
    assert verdict(policy, [*PROMPTS, [40, 41], REPEATED], hit.__contains__, size) == expected


def test_jumps_in_many_requests_fail_unless_their_prompts_start_alike():
    assert verdict("bf16", [[n, 9] * 6 for n in range(10, 14)], bool, 1.5) == "fail"
    alike = [[*REPEATED, n] for n in range(10, 14)]
    assert verdict("bf16", alike, bool, 1.5) == "inconclusive"


def test_transformers_in_bfloat16_does_not_fail_where_the_twins_jump_in_other_rows():
    """SmolLM2 may make the last of these ids an attention sink, which moves its logits by 3."""
    name, prompts = "HuggingFaceTB/SmolLM2-135M-Instruct", [list(range(1, 9))]
    model = needs("transformers").AutoModelForCausalLM.from_pretrained(name).float()
    golden = tt.record(model, prompts, max_new_tokens=1, precisions=["bf16"], ignore_eos=True)
    sink = generate(in_dtype(model, "bfloat16"), prompts=prompts, steps=1)
    assert not tt.verify(golden, sink, "bf16").failures
    run = golden.blank()  # Not every processor's kernels make that jump.
    run.add(0, [int((-golden[0].logits.to_numpy()[0]).argsort()[15])])
    assert "in jumps" in tt.verify(golden.compact(), run, "bf16").doubts[0]
