"""Sampled runs of small models, and their reports."""

from tenspan import testing as tt
from tests.support.runs import decode, emit, toy_model


def sampled(choose, prompts, samples=1, steps=24, **settings):
    """`choose(request, beam)` gives the function that picks that output's tokens."""
    run = tt.Run(prompts, max_new_tokens=steps, **{"temperature": 1.0} | settings)
    for request, prompt in run.prompts.items():
        for beam in range(samples):
            emit(run, request, decode(prompt, steps, choose(request, beam)), beam)
    return run


def scored(run):
    return tt.verify(tt.score(toy_model, run), run, "fp32")


def prompts(count):
    return [[n, 1] for n in range(count)]


def sampled_from(model, choose, count, steps=24, **settings):
    """`choose(request)` gives the function that picks that output's tokens."""
    starts = [[1, n] for n in range(count)]
    run = tt.Run(starts, max_new_tokens=steps, **{"temperature": 1.0} | settings)
    for request, prompt in run.prompts.items():
        tokens, pick = [], choose(request)
        while len(tokens) < steps:
            tokens.append(int(pick(model(prompt + tokens)[-1])))
        run.add(request, tokens)
    return run
