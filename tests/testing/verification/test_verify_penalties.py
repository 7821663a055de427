"""Samplers that report the model's own values, and avoid some tokens all the same."""

import functools

import numpy as np
import pytest

from tenspan import testing as tt
from tests.support.engine import generate, reference, verdicts
from tests.support.runs import emit, kinds, sampler

WIDTH = 300
TABLE = np.random.default_rng(0).normal(0, 2, (WIDTH, WIDTH)).astype(np.float32)
TABLE[:, 7] += 4


def model(tokens, table=TABLE):
    """It favours what came after the last token before, so that texts repeat as a model's do."""
    rows, followers = table[tokens], {}
    for row, earlier, token in zip(rows, [None, *tokens], tokens, strict=False):
        followers[earlier] = token
        if token in followers:
            row[followers[token]] = row.max() + 2
    return rows


def checked(change, steps=96, count=6, seed=0, error=0.0, policy="fp32"):
    """`change(row, prompt, tokens)` edits the logits that the sampler sees."""
    random = np.random.default_rng(seed)
    run = tt.Run(random.integers(WIDTH, size=(count, 6)), max_new_tokens=steps, temperature=0.8)
    table = TABLE + random.normal(0, error, TABLE.shape).astype(np.float32)
    engine = functools.partial(model, table=table)
    for request, prompt in run.prompts.items():
        tokens, draw = [], sampler(100 * seed + request, 0.8)
        while len(tokens) < steps:
            change(row := engine(prompt + tokens)[-1], prompt, tokens)
            tokens.append(int(draw(row)))
        emit(run, request, tokens, model=engine)
    return tt.verify(tt.score(model, run), run, policy)


def avoiding(size, penalty=np.inf, counts_prompt=True):
    def change(row, prompt, tokens):
        seen = prompt * counts_prompt + tokens
        ngrams = {tuple(seen[start : start + size]) for start in range(len(seen) - size + 1)}
        row[[last for *first, last in ngrams if first == seen[1 - size :]]] -= penalty

    return change


def unchanged(row, prompt, tokens):
    pass


@pytest.mark.parametrize("counts_prompt", [False, True])
@pytest.mark.parametrize(("size", "penalty"), [(2, np.inf), (3, np.inf), (4, np.inf), (3, 3.0)])
def test_a_ban_or_a_penalty_on_repeated_ngrams_fails(size, penalty, counts_prompt):
    report = checked(avoiding(size, penalty, counts_prompt))
    assert kinds(report) == {"sampler"}
    assert f"n-grams of {size} tokens" in report.failures[0].message
    assert "no_repeat_ngram_size" in report.failures[0].cause


@pytest.mark.heavy
@pytest.mark.parametrize(("words", "named"), [(300, True), (10, False)])
def test_a_ban_on_ngrams_is_named_unless_an_output_repeats_one(words, named):
    tiny, draw = reference(vocab_size=words), sampler(0, 0.3)
    run = generate(tiny, ["logits"], prompts=[[3]], steps=48, choose=draw, temperature=0.3)
    (report := verdicts(run, "fp32", tiny)).check()
    assert any("no_repeat_ngram_size" in fault for fault in report.blind_to) == named


def test_a_banned_token_fails():
    def ban(row, prompt, tokens):
        row[7] = -np.inf

    (failure,) = checked(ban).failures
    assert failure.message.startswith("token 7 is never drawn")
    (doubt,) = checked(ban, steps=3, count=60).doubts
    assert doubt.startswith("token 7 is never drawn")


@pytest.mark.parametrize("seed", range(4))
def test_a_sampler_that_avoids_nothing_passes_though_its_errors_repeat(seed):
    checked(unchanged, seed=seed).check()
    checked(unchanged, seed=seed, error=0.02, policy="bf16").check()
