"""A plain beam search over the toy model, with faults to plant in it."""

import itertools

import numpy as np

from tenspan import testing as tt
from tests.support.runs import (
    PROMPTS,
    emit,
    log_softmax,
    toy_model,
)

WIDTH, STEPS, ENDS = 4, 10, (7, 20, 36)


def search(prompt, model=toy_model, *, ends=(), length_penalty=0.0, width=WIDTH, **faults):
    penalty, finishes = faults.get("penalty", 0.0), faults.get("finishes", True)
    running, finished = [(0.0, [])], []
    for _ in range(STEPS):
        candidates = []
        for score, tokens in running:
            row = log_softmax(model(prompt + tokens)[-1])
            row[tokens] -= penalty
            if len(tokens) < faults.get("least", 0):
                row[list(ends)] = -np.inf
            if faults.get("bans_pairs"):
                row[[b for a, b in itertools.pairwise(tokens) if a == tokens[-1]]] = -np.inf
            candidates += [(score + value, [*tokens, token]) for token, value in enumerate(row)]
        candidates.sort(reverse=True)
        ending = candidates[: faults.get("may_end", width)]
        finished += [each for each in ending if finishes and each[1][-1] in ends]
        running = [each for each in candidates if each[1][-1] not in ends][:width]
    ranked = sorted(finished + running, key=lambda c: -c[0] / len(c[1]) ** length_penalty)
    return [tokens for _, tokens in ranked[:width]]


def searched(change=list, model=toy_model, *, prompts=PROMPTS, stated=None, **options):
    run = tt.Run(prompts, max_new_tokens=STEPS, end_id=options.get("ends"), length_penalty=stated)
    run.beam_width = WIDTH
    for request, prompt in run.prompts.items():
        for beam, tokens in enumerate(change(search(prompt, model, **options))):
            emit(run, request, tokens, beam, model)
    return run


def without_ends(beams, ends=ENDS):
    return [tokens[: len(tokens) - (tokens[-1] in ends)] for tokens in beams]


def noisy(seed, size, model=toy_model):
    errors = np.random.default_rng(seed).normal(0, size, (2, 64, 50)).astype("f4")
    return lambda tokens: model(tokens) + errors[0, tokens] + errors[1, : len(tokens)]
