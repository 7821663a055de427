"""Refusing a model whose logits depend on how it is called.

A golden comes from cached decoding or from one pass over a whole sequence, and its noise from such
passes. In some releases of transformers, these are different functions for some models.
"""

import contextlib
import random
from collections.abc import Callable, Iterable
from typing import Any

from tenspan.testing.reference.batches import output_logits
from tenspan.testing.reference.libraries import import_torch
from tenspan.testing.reference.model import Reference
from tenspan.testing.runs import Key, Run, describe

_STEPS = 4
# These are shares of the spread of a row of logits. A decode step has kernels of its own, whose
# rounding parts the rows of the most sensitive models by a few ten-thousandths.
_LEAST_LEAK, _LEAST_CACHE_ERROR = 1e-3, 1e-2

# Given a prompt and its output, it computes the same rows of logits in two ways.
_Trial = Callable[[Reference, list[int], list[int]], tuple[Any, Any]]


def require_sound_pass(reference: Reference) -> None:
    """One pass gives the rows of all steps only if no row depends on the tokens after it."""
    _require_own_arithmetic(reference)
    if _differs(reference, _with_later_tokens, *_short_request(reference), _LEAST_LEAK):
        raise ValueError(
            f"{reference.kind} lets a token see later ones, so one pass cannot score an output: "
            "use a causal model, or give score a function that decodes"
        )


def require_decodable(reference: Reference, prompts: Iterable[list[int]], count: int) -> None:
    """Some caches go wrong only after a prompt that is shorter than a convolution's kernel."""
    require_sound_pass(reference)
    prompt, tokens = min(prompts, key=len)[:_STEPS], _short_request(reference)[1][:count]
    if _cache_differs(reference, prompt, tokens):
        raise ValueError(
            f"{reference.kind} gives other logits with its KV cache than without: try another "
            "release of transformers, or use score, which does not decode"
        )


def cache_follows_beams(reference: Reference) -> bool:
    """For some models, transformers does not move a recurrent state when beams change places."""
    prompt, (token, *_) = _short_request(reference)
    if not reference.fits(prompt, 3):
        return False
    try:
        rows = [reference.row_of_beam(prompt, token, token + 1, lead) for lead in (-1, 1)]
    except Exception:  # Others raise, each in a way of its own.
        return False
    return _gap(*rows) <= _LEAST_LEAK


def require_scorable(reference: Reference, run: Run, keys: Iterable[Key]) -> None:
    """A cache that is broken from the start casts no doubt on a whole pass."""
    require_sound_pass(reference)
    try:
        if _cache_differs(reference, *_short_request(reference)):
            return
    except Exception:  # A checkpoint's own code often decodes only with one release.
        return
    require_agreement(reference, run, keys)


def require_agreement(reference: Reference, run: Run, keys: Iterable[Key]) -> None:
    """At the end of the longest of these outputs. A sliding window may be in the cache alone."""
    lengths = {key: _cached(reference, run.prompts[key[0]], run[key].tokens) for key in keys}
    tried = [
        key
        for key, length in lengths.items()
        if len(run[key].tokens) > 1 and length > 2 * _STEPS
        if not reference.depends_on_length(length)
    ]
    if (key := max(tried, key=lengths.__getitem__, default=None)) is None:
        return
    prompt, tokens = run.prompts[key[0]], run[key].tokens
    if not reference.has_encoder:
        prompt, tokens = prompt + tokens[:-_STEPS], tokens[-_STEPS:]
    if _cache_differs(reference, prompt, tokens):
        raise ValueError(
            f"at the end of {describe(*key)}, {reference.kind} gives other logits with its KV "
            "cache than without, and either may be right: use shorter sequences or another release "
            "of transformers, or give score a function that returns the logits that you trust"
        )


def _require_own_arithmetic(reference: Reference) -> None:
    """A wrapper may turn autocast back on, or call the model that this one is a copy of."""
    torch, autocasts = import_torch(), []

    def note(*_: object) -> None:
        autocasts.append(torch.is_autocast_enabled(reference.device.type))

    with contextlib.ExitStack() as undo:
        for layer in reference.module.modules():
            if not list(layer.children()):
                undo.enter_context(layer.register_forward_pre_hook(note))
        reference.logits(*_short_request(reference))
    if not autocasts or any(autocasts):
        raise ValueError(
            f"{reference.kind} has a forward that turns on autocast or runs another model, so its "
            "precision cannot be set: pass the model without that wrapper, or its folder"
        )


def _short_request(reference: Reference) -> tuple[list[int], list[int]]:
    # Special tokens are at the ends of a vocabulary.
    usual = range(reference.vocab_size // 4, reference.vocab_size // 2 + 1)
    count = max(int(min(_STEPS, reference.lengths.context / 2)), 1)
    ids = random.Random(0).choices(usual, k=2 * count)
    return ids[:count], ids[count:]


def _cached(reference: Reference, prompt: list[int], tokens: list[int]) -> int:
    """The length of the decoder's sequence."""
    return len(tokens) + (0 if reference.has_encoder else len(prompt))


def _cache_differs(reference: Reference, prompt: list[int], tokens: list[int]) -> bool:
    if reference.depends_on_length(_cached(reference, prompt, tokens)):
        return False  # No one cache serves such a sequence.
    return _differs(reference, _with_cache, prompt, tokens, _LEAST_CACHE_ERROR)


def _differs(
    reference: Reference, trial: _Trial, prompt: list[int], tokens: list[int], least: float
) -> bool:
    """A near tie between two experts may part the rows for one prompt, but hardly for two."""
    if not reference.is_unrounded:  # In 16 bits, rounding alone would part the rows.
        return False
    return all(_gap(*trial(reference, each, tokens)) > least for each in (prompt, prompt[::-1]))


def _gap(rows: Any, other_rows: Any) -> float:
    one, other = (each[-_STEPS:].nan_to_num(neginf=0) for each in (rows, other_rows))
    return float(((one - other).std(1) / one.std(1)).quantile(0.5))


def _with_later_tokens(
    reference: Reference, prompt: list[int], tokens: list[int]
) -> tuple[Any, Any]:
    return output_logits(reference, prompt, tokens)[:1], reference.logits(prompt, tokens[:1])[1]


def _with_cache(reference: Reference, prompt: list[int], tokens: list[int]) -> tuple[Any, Any]:
    return reference.decoded_logits(prompt, tokens), output_logits(reference, prompt, tokens)
