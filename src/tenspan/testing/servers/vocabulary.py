"""Going between token ids and the text that some servers take or give in their place."""

import re
import threading
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from tenspan.testing.servers.errors import ServerError, UnsupportedError
from tenspan.testing.servers.messages import Messages

Spelling = str | bytes
_Table = dict[str, int | None]  # None marks a text that several tokens share.

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_FEWEST_TO_JUDGE = 8


class Vocabulary:
    """Without a tokenizer it numbers texts as they come, which serves to compare replies."""

    def __init__(self, tokenizer: Any | None) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.RLock()  # A fast tokenizer raises if two threads use it at once.
        self._tables: list[_Table] = []
        self._numbers: dict[Spelling, int] = {}

    def __bool__(self) -> bool:
        return self._tokenizer is not None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if self._tokenizer is None:
            return []
        with self._lock:
            found = self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)
        return list(found["input_ids"])

    def encode_chat(self, messages: Messages) -> list[int]:
        if self._tokenizer is None:
            return []
        if not self._tokenizer.chat_template:
            raise UnsupportedError("the server only chats, and the model has no chat template")
        text = self._tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=True
        )
        return self.encode(text, add_special_tokens=False)

    def prompt_text(self, ids: Sequence[int]) -> str:
        """It leaves out the start token, which a server adds to any text."""
        if self._tokenizer is None:
            raise UnsupportedError("the server takes only text, which needs the model's tokenizer")
        whole, bare = self.encode("a"), self.encode("a", add_special_tokens=False)
        start = whole[: whole.index(bare[0])]
        return self._decode([ids[len(start) :] if list(ids[: len(start)]) == start else ids])[0]

    def continuation(self, prompt: Sequence[int], text: str) -> list[int]:
        """The tokenizer's own split of `text` after `prompt`, or nothing if it spells another."""
        if self._tokenizer is None:
            words = re.findall(r"\s*\S+|\s+", text)
            return list(map(self._numbered(words).__getitem__, words))
        if "\N{REPLACEMENT CHARACTER}" in text:
            return []
        last = list(prompt[-1:])
        before = self._decode([last])[0]
        # Some tokenizers put a space before a text, and any may merge it with what came before.
        for lead in ("", before, "\n"):
            skipped = len(self.encode(lead, add_special_tokens=False))
            ids = self.encode(lead + text, add_special_tokens=False)[skipped:]
            if self._decode([last + ids])[0] == before + text:
                return ids
        return []

    def ids_of(self, spellings: Collection[Spelling]) -> dict[Spelling, int]:
        """The tokens of one reply. What is ambiguous is left out."""
        if self._tokenizer is None:
            return self._numbered(spellings)
        texts = {spelling: text for spelling in spellings if (text := _whole_text(spelling))}
        if not texts:
            return {}
        # The reply shows how this server spells tokens: the best tables know the most of it.
        known = [(sum(text in table for text in texts.values()), table) for table in self._spelt()]
        most = max(count for count, _ in known)
        if len(texts) >= _FEWEST_TO_JUDGE and most < len(texts) / 2:
            raise ServerError(
                f"only {most} of the {len(texts)} tokens in the server's reply are in the model's "
                "vocabulary: it serves another model"
            )
        tables, found = [table for count, table in known if count == most], {}
        for spelling, text in texts.items():
            ids = {table[text] for table in tables if text in table}
            if len(ids) == 1 and (token := ids.pop()) is not None:
                found[spelling] = token
        return found

    def _numbered(self, spellings: Iterable[Spelling]) -> dict[Spelling, int]:
        with self._lock:
            return {each: self._numbers.setdefault(each, len(self._numbers)) for each in spellings}

    def _decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        assert self._tokenizer is not None
        with self._lock:
            texts = self._tokenizer.batch_decode(
                [list(row) for row in rows],
                skip_special_tokens=False,
                clean_up_tokenization_spaces=False,
            )
        return list(texts)

    def _spelt(self) -> list[_Table]:
        """Servers spell a token as it reads within a text, or alone, or in the tokenizer's file."""
        assert self._tokenizer is not None
        with self._lock:
            if not self._tables:
                pieces = {token: piece for piece, token in self._tokenizer.get_vocab().items()}
                lead = self.encode("a", add_special_tokens=False)
                skipped = len(self._decode([lead])[0])
                within = self._decode([[*lead, token] for token in pieces])
                alone = self._decode([[token] for token in pieces])
                ways = [text[skipped:] for text in within], alone, list(pieces.values())
                self._tables = [_table(pieces, texts) for texts in ways]
            return self._tables


def _table(pieces: dict[int, str], texts: Sequence[str]) -> _Table:
    ordinary: _Table = {}
    single_bytes: _Table = {}
    for (token, piece), text in zip(pieces.items(), texts, strict=True):
        table = single_bytes if _BYTE_TOKEN.fullmatch(piece) else ordinary
        table[text] = None if text in table else token
    # A tokenizer falls back on bytes only for what has no token, so no model learns the others.
    return single_bytes | ordinary


def _whole_text(spelling: Spelling) -> str:
    """It is empty for a part of a character, which reads the same for many tokens."""
    text = spelling if isinstance(spelling, str) else spelling.decode("utf-8", "replace")
    return "" if "\N{REPLACEMENT CHARACTER}" in text or text.startswith("bytes:\\x") else text
