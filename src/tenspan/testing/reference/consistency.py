"""Refusing a model whose logits depend on how it is called.

A golden comes from cached decoding or from one pass over a whole sequence, and its noise from such
passes. In some releases of transformers, these are different functions for some models.
"""

import random
from collections.abc import Callable
from typing import Any

from tenspan.testing.reference.batches import output_logits
from tenspan.testing.reference.model import Reference

_STEPS = _SHORT_PROMPT = 4
# These are shares of the spread of a row of logits. A decode step has kernels of its own, whose
# rounding parts the rows of the most sensitive models by a few ten-thousandths.
_LEAST_LEAK, _LEAST_CACHE_ERROR = 1e-3, 1e-2

# Given a prompt, it computes the same rows of logits in two ways.
_Probe = Callable[[Reference, list[int]], tuple[Any, Any]]


def require_causal(reference: Reference) -> None:
    """One pass gives the rows of all steps only if no row depends on the tokens after it."""
    if _differs(reference, _with_later_tokens, _SHORT_PROMPT, _LEAST_LEAK):
        raise ValueError(
            f"{reference.kind} lets a token see later ones, so one pass cannot score an output: "
            "use a causal model, or give score a function that decodes"
        )


def require_decodable(reference: Reference, longest: int) -> None:
    """For a golden that is decoded with the KV cache, to `longest` tokens with the prompt."""
    require_causal(reference)
    if _cache_differs(reference, _SHORT_PROMPT):
        raise ValueError(
            f"{reference.kind} gives other logits with its KV cache than without: try another "
            "release of transformers, or use score, which does not decode"
        )
    _require_agreement_at(reference, longest)


def require_scorable(reference: Reference, longest: int) -> None:
    """A cache that is broken from the start casts no doubt on a whole pass."""
    require_causal(reference)
    try:
        if _cache_differs(reference, _SHORT_PROMPT):
            return
    except Exception:  # A checkpoint's own code often decodes only with one release.
        return
    _require_agreement_at(reference, longest)


def _require_agreement_at(reference: Reference, longest: int) -> None:
    """A sliding window, say, may be in the cache alone."""
    if (length := longest - _STEPS) > _SHORT_PROMPT and _cache_differs(reference, length):
        raise ValueError(
            f"at {longest} tokens, {reference.kind} gives other logits with its KV cache than "
            "without, and either may be right: use shorter sequences or another release of "
            "transformers, or give score a function that returns the logits that you trust"
        )


def _cache_differs(reference: Reference, length: int) -> bool:
    return _differs(reference, _with_cache, length, _LEAST_CACHE_ERROR)


def _differs(reference: Reference, probe: _Probe, length: int, least: float) -> bool:
    """A near tie between two experts may part the rows of one prompt, but hardly those of two."""
    if not reference.is_unrounded:  # In 16 bits, rounding alone would part the rows.
        return False
    return all(_gap(reference, probe, length, seed) > least for seed in range(2))


def _gap(reference: Reference, probe: _Probe, length: int, seed: int) -> float:
    # Special tokens are at the ends of a vocabulary.
    usual = range(reference.vocab_size // 4, reference.vocab_size // 2 + 1)
    prompt = random.Random(seed).choices(usual, k=length)
    while prompt and not reference.fits(prompt, _STEPS):
        del prompt[-1]
    if not prompt:
        return 0.0
    one, other = (rows.nan_to_num(neginf=0) for rows in probe(reference, prompt))
    return float(((one - other).std(1) / one.std(1)).quantile(0.5))


def _with_later_tokens(reference: Reference, prompt: list[int]) -> tuple[Any, Any]:
    whole, first = (output_logits(reference, prompt, prompt[:count]) for count in (_STEPS, 1))
    return whole[:1], first


def _with_cache(reference: Reference, prompt: list[int]) -> tuple[Any, Any]:
    tokens, decoded = reference.greedy(prompt, _STEPS, [])
    return decoded, output_logits(reference, prompt, tokens)
