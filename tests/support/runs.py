"""Sample runs, a toy model, and ways to damage a run."""

from pathlib import Path

import numpy as np

from tenspan import testing as tt

GOLDENS = Path(__file__).parents[1] / "data" / "goldens"
VOCABULARY, END = 50, 49
PROMPTS = [[3], [1, 2, 3], [9, 8, 7, 6], [5, 5, 4, 4, 3, 3]]
_TABLES = np.random.default_rng(0).normal(0, 2, (2, 64, VOCABULARY)).astype(np.float32)
_TABLES[..., END] = -20


def sample(name):
    return tt.Run.load(GOLDENS / name)


def contents(folder):
    """Every file below the folder, hidden ones too, and None for each folder."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


def toy_model(tokens):
    """Logits that depend on each token and its position. It never wants the end token."""
    return _TABLES[0, tokens] + _TABLES[1, : len(tokens)]


def log_softmax(rows):
    rows = np.asarray(rows, np.float64)
    return rows - np.logaddexp.reduce(rows, axis=-1, keepdims=True)


def toy_run(prompts=PROMPTS, steps=8, choose=np.argmax, **settings):
    run = tt.Run(prompts, max_new_tokens=steps, end_id=END, pad_id=0, **settings)
    for request, prompt in run.prompts.items():
        tokens = []
        for _ in range(steps):
            tokens.append(int(choose(toy_model(prompt + tokens)[-1])))
        rows = toy_model(prompt + tokens[:-1])
        logits = rows[len(prompt) - 1 :]
        log_probs = log_softmax(logits)[range(steps), tokens]
        run.add(
            request,
            tokens,
            log_probs=log_probs,
            cum_log_prob=log_probs.sum(),
            logits=logits,
            context_logits=rows[: len(prompt)],
        )
    return run


def decode(prompt, steps, choose=np.argmax, stops=()):
    tokens = []
    while len(tokens) < steps and not (tokens and tokens[-1] in stops):
        tokens.append(int(choose(toy_model(prompt + tokens)[-1])))
    return tokens


def emit(run, request, tokens, beam=0, model=toy_model):
    """Adds `tokens` with the model's own values for them."""
    prompt = run.prompts[request]
    logits = model(prompt + tokens[:-1])[len(prompt) - 1 :][: len(tokens)]
    log_probs = log_softmax(logits)[range(len(tokens)), tokens]
    values = {"log_probs": log_probs, "cum_log_prob": log_probs.sum(), "logits": logits}
    run.add(request, tokens, beam=beam, **values)


def sampler(seed, temperature=1.0, top_k=0, top_p=1.0, noise=0.0):
    random = np.random.default_rng(seed)

    def choose(row):
        row = row + random.uniform(-noise, noise, len(row))
        order = np.argsort(-row)[: top_k or None]
        probs = np.exp(log_softmax(row[order] / temperature))
        probs[np.cumsum(probs) - probs >= top_p] = 0
        return random.choice(order, p=probs / probs.sum())

    return choose


def parts(output):
    """An output as the arguments of `add`, all of them writable copies."""
    found = {"tokens": list(output.tokens), "cum_log_prob": output.cum_log_prob}
    for name in ("log_probs", "logits", "context_logits"):
        held = getattr(output, name)
        found[name] = None if held is None else held.to("cpu").to_numpy(copy=True)
    return found


def edited(run, edit=None, *, at=None, keep=None, **settings):
    """A copy in which `edit(parts)` changed the output `at`, or all. False drops an output."""
    copy = run.blank(**settings)
    copy.meta = dict(run.meta)
    for key in run:
        found = parts(run[key])
        if keep is not None:
            found = {name: value for name, value in found.items() if name in ("tokens", *keep)}
        if edit is None or at not in (None, key, key[0]) or edit(found) is not False:
            copy.add(key[0], beam=key[1], **found)
    return copy


def put(name, index, value):
    return lambda found: found[name].__setitem__(index, value)


def shift(name, index, amount):
    return lambda found: found[name].__setitem__(index, found[name][index] + amount)


def kinds(report):
    return {failure.kind for failure in report.failures}


def places(report):
    return [(f.kind, f.request, f.beam, f.step) for f in report.failures]


def assert_same(first, second):
    for name in (
        "prompts",
        "max_new_tokens",
        "end_ids",
        "ignore_eos",
        "pad_id",
        "temperature",
        "top_k",
        "top_p",
        "length_penalty",
    ):
        assert getattr(first, name) == getattr(second, name), name
    assert (first.beam_width, first.scored) == (second.beam_width, second.scored)
    assert set(first) == set(second)
    for key in first:
        np.testing.assert_equal(parts(first[key]), parts(second[key]))
        np.testing.assert_equal(first[key].top_log_probs, second[key].top_log_probs)
