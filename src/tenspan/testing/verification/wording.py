"""Tokens and failures in words, for the terminal and the page alike."""

import os
from collections.abc import Callable
from typing import Any

from tenspan.testing.runs.values import describe
from tenspan.testing.verification.failure import Failure

Decoder = Callable[[list[int]], str]

_TOKEN_KINDS = ("token", "sampler", "stream", "prompt")


def decoder_for(tokenizer: Any) -> Decoder | None:
    if isinstance(tokenizer, str | os.PathLike):
        from tenspan.testing.reference.loading import load_tokenizer

        tokenizer = load_tokenizer(tokenizer)
    decode: Decoder | None = getattr(tokenizer, "decode", tokenizer)
    if decode is not None and not callable(decode):
        raise TypeError(
            f"a tokenizer needs a decode method, which {type(tokenizer).__name__} lacks"
        )
    return decode


class Wording:
    def __init__(self, decode: Decoder | None, names_beams: bool) -> None:
        self._decode, self._names_beams = decode, names_beams

    def text(self, tokens: list[int]) -> str | None:
        """None without a tokenizer, or where it knows no text for these ids."""
        if self._decode is None or min(tokens, default=0) < 0:
            return None
        try:
            return str(self._decode(tokens)) or None
        except (LookupError, OverflowError, ValueError):  # a faulty run may hold any id
            return None

    def token(self, token: int | None) -> str:
        if token is None:
            return "nothing"
        text = self.text([token])
        return str(token) if text is None else f"{text!r} ({token})"

    def place(self, failure: Failure) -> str:
        if failure.request is None:
            return "whole run"
        where = describe(
            failure.request, failure.beam if self._names_beams or failure.beam else None
        )
        if failure.step is None:
            return where
        return f"{where}, step {failure.step}{' (prompt)' if failure.step < 0 else ''}"

    def finding(self, failure: Failure) -> str:
        expected, actual = failure.expected, failure.actual
        if failure.kind not in _TOKEN_KINDS or int not in (type(expected), type(actual)):
            return failure.message
        parts = [f"got {self.token(actual)}"]
        if expected is not None or failure.kind == "prompt":
            parts.insert(0, f"expected {self.token(expected)}")
        if failure.margin is not None:
            parts.append(f"margin {failure.margin:.3g}")
        return f"{', '.join(parts)}; {failure.message}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
