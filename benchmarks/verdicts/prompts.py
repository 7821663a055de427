"""Seeded sets of prompts: half prose, and half random tokens that the model should copy."""

import random

from benchmarks.verdicts.models import Checkpoint
from tenspan.testing.auditing.corpus import PARAGRAPHS

REQUESTS = 8
NEW_TOKENS = 24
SHORTEST, LONGEST = 12, 48

_REPEATED = 4
# These ids are whole words or common pieces in every tokenizer of the scoreboard.
_WORDS = range(1000, 10000)
_TRANSLATE = ("translate English to German:", "translate English to French:")
_COPY = "summarize:"


def prompt_set(checkpoint: Checkpoint, seed: str) -> list[list[int]]:
    """Prose at the even places and copying at the odd ones. Both kinds are short and long."""
    rng = random.Random(seed)
    texts = rng.sample(PARAGRAPHS, REQUESTS // 2)
    prompts = []
    for text, prose, copy in zip(texts, _lengths(rng), _lengths(rng), strict=True):
        prompts += [_prose(checkpoint, rng, text, prose), _copy(checkpoint, rng, copy)]
    return prompts


def _lengths(rng: random.Random) -> list[int]:
    """One length from each quarter of the range, in random order."""
    width = (LONGEST - SHORTEST) // (REQUESTS // 2)
    lengths = [rng.randint(low, low + width) for low in range(SHORTEST, LONGEST, width)]
    return rng.sample(lengths, len(lengths))


def _prose(checkpoint: Checkpoint, rng: random.Random, text: str, length: int) -> list[int]:
    if checkpoint.model.has_encoder:
        return _task(checkpoint, rng.choice(_TRANSLATE), _encode(checkpoint, text), length)
    return (_start(checkpoint) + _encode(checkpoint, text))[:length]


def _copy(checkpoint: Checkpoint, rng: random.Random, length: int) -> list[int]:
    words = _WORDS if checkpoint.model.repository else range(3, checkpoint.config.vocab_size)
    tokens = rng.sample(words, length)
    if checkpoint.model.has_encoder:
        return _task(checkpoint, _COPY, tokens, length)
    return (_start(checkpoint) + tokens)[: length - _REPEATED] + tokens[:_REPEATED]


def _task(checkpoint: Checkpoint, task: str, tokens: list[int], length: int) -> list[int]:
    return [*(_encode(checkpoint, task) + tokens)[: length - 1], checkpoint.config.eos_token_id]


def _start(checkpoint: Checkpoint) -> list[int]:
    return [checkpoint.config.bos_token_id] if checkpoint.model.has_start_token else []


def _encode(checkpoint: Checkpoint, text: str) -> list[int]:
    if not checkpoint.model.repository:
        return list(text.encode())  # A tiny model has no tokenizer.
    return list(checkpoint.tokenizer.encode(text, add_special_tokens=False))
