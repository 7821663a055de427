"""The prompts of the probes. No two start alike, so none meets a prefix cache by accident."""

import itertools
import random
import re
from collections.abc import Callable, Iterable
from importlib import resources
from typing import Any

from tenspan.testing.runs import shared_prefix

PARAGRAPHS = resources.files(__package__).joinpath("prose.txt").read_text("utf-8").splitlines()

_CUE, _PASSAGE = 4, 40  # A passage's first few tokens make the model copy the rest of it.
_FEW_TOKENS = 24
_RANDOM_PARAGRAPH = 64


class Corpus:
    """Its pieces are token ids, or words if nothing can turn text into ids."""

    def __init__(
        self, paragraphs: list[list[Any]], start: list[Any], words: Iterable[Any], seed: int
    ) -> None:
        self._random = random.Random(seed)
        self._paragraphs, self._start = paragraphs, start
        self._unused = itertools.cycle(self._random.sample(paragraphs, len(paragraphs)))
        self._words = sorted(set(words))
        self.has_ids = isinstance(self._words[0], int)

    @staticmethod
    def of_tokenizer(tokenizer: Any, seed: int) -> "Corpus | None":
        """None if the tokenizer knows too few of the words."""
        paragraphs = [tokenizer.encode(text, add_special_tokens=False) for text in PARAGRAPHS]
        whole, bare = tokenizer.encode(PARAGRAPHS[0]), paragraphs[0]
        starts = (whole[:n] for n in range(len(whole)) if whole[n : n + len(bare)] == bare)
        tokens = set().union(*paragraphs) - set(tokenizer.all_special_ids)
        if len(tokens) < _FEW_TOKENS:
            return None
        # Whole words keep their ids on a server that takes only text.
        words = [t for t in tokens if re.fullmatch(r" ?(\w+) \1", tokenizer.decode([t, t]))]
        chosen = words if len(words) >= _FEW_TOKENS else tokens
        return Corpus(paragraphs, next(starts, []), chosen, seed)

    @staticmethod
    def of_server(encode: Callable[[str], list[int]], seed: int) -> "Corpus":
        """`encode` asks the server for the ids of a text, with any start token."""
        encoded = [encode(text) for text in PARAGRAPHS]
        start = encoded[0][: min(shared_prefix(encoded[0], ids) for ids in encoded)]
        # The server may have cached these texts, so no prompt starts as they do.
        paragraphs = [ids[len(start) + 1 :] for ids in encoded]
        if len(tokens := set().union(*paragraphs)) < _FEW_TOKENS:
            return Corpus.of_ids(range(3, _FEW_TOKENS + 3), seed)
        return Corpus(paragraphs, start, tokens, seed)

    @staticmethod
    def of_ids(ids: Iterable[int], seed: int) -> "Corpus":
        """Random tokens stand in for prose."""
        words, chooser = list(ids), random.Random(f"paragraphs {seed}")
        paragraphs = [chooser.choices(words, k=_RANDOM_PARAGRAPH) for _ in PARAGRAPHS]
        return Corpus(paragraphs, [], words, seed)

    @staticmethod
    def of_words(seed: int) -> "Corpus":
        paragraphs = [text.split() for text in PARAGRAPHS]
        words = (word for paragraph in paragraphs for word in paragraph if word.isalpha())
        return Corpus(paragraphs, [], words, seed)

    def prompt(self, pieces: list[Any]) -> list[int] | str:
        return pieces if self.has_ids else " ".join(pieces)

    def words(self, count: int) -> list[Any]:
        if count <= len(self._words):
            return self._random.sample(self._words, count)
        return self._random.choices(self._words, k=count)

    def started(self, pieces: list[Any]) -> list[Any]:
        return self._start + pieces

    def prose(self, length: int) -> list[Any]:
        return self.started(next(self._unused))[:length]

    def copying(self, length: int) -> list[Any]:
        """Random words and then their first few, which makes the model copy from every slot."""
        words = self.words(length - _CUE)
        return self.started(words)[: length - _CUE] + words[:_CUE]

    def recalling(self, length: int) -> list[Any]:
        """As `copying`, with prose in between, so that the model must read far back."""
        if length <= 2 * _CUE:
            return self.started(self.words(length))[:length]
        if length <= _PASSAGE + _CUE:
            return self.copying(length)
        passage = self.words(_PASSAGE)
        pieces = self.started(passage)
        while len(pieces) < length:
            pieces += self._random.choice(self._paragraphs)
        return pieces[: length - _CUE] + passage[:_CUE]

    def seed(self) -> int:
        return self._random.randrange(1, 1 << 31)
