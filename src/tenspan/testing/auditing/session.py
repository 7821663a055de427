"""Sending requests to an engine, and keeping every reply that arrives."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from tenspan.testing.auditing.corpus import Corpus
from tenspan.testing.auditing.function import Function
from tenspan.testing.auditing.subject import Subject
from tenspan.testing.auditing.transcript import Chat, Cut, Exchange, Transcript
from tenspan.testing.servers import (
    PromptTooLongError,
    Request,
    Server,
    ServerError,
    UnsupportedError,
)

_COMMON_IDS = range(3, 64)  # Any vocabulary has these, and they come after the usual special ones.
_MOST_WORDS = 10_000  # Later ids may be tokens that the model never saw in training.


@dataclass
class Session:
    """`context` is the most tokens that a prompt and its output may have together."""

    server: Server
    subject: Subject | None
    corpus: Corpus
    transcript: Transcript
    context: int
    quick: bool
    announce: Callable[[str], object]
    last_size: int = 0  # Of the latest request, which a server may have found too long.
    _longest_answered: int = 0
    _first_answered: Request | None = None

    def request(self, pieces: list[Any], max_tokens: int, **settings: Any) -> Request:
        """Unless the settings say otherwise, it is greedy and reads nothing from the cache."""
        settings.setdefault("use_cache", False)
        return Request(self.corpus.prompt(pieces), max_tokens, **settings)

    @contextlib.contextmanager
    def attempt(self, probe: str) -> Iterator[None]:
        """A part of a probe that a server may be unable to run, while the rest goes on."""
        try:
            yield
        except UnsupportedError as error:
            self.transcript.skipped[probe] = str(error)

    def send(self, name: str, request: Request) -> Exchange:
        self.announce(f"sending {name}")
        with self._refusal_explained(_size(request)):
            exchange = Exchange(name, request, self.server.complete(request))
        if exchange.is_truncated(self.server.info):
            cut = Cut(len(request.prompt), exchange.given_count, exchange.reply.curl)
            self.transcript.cuts.append(cut)
            self.last_size = cut.given
            raise PromptTooLongError(f"the server {cut}")
        return self._keep(exchange)

    def send_chat(self, messages: list[dict[str, str]]) -> None:
        with self._refusal_explained(0):
            self.transcript.chats.append(Chat(messages, self.server.chat_prompt(messages)))

    def send_together(self, requests: dict[str, Request]) -> None:
        self.announce(f"sending {len(requests)} requests at once")
        if isinstance(self.server, Function):
            replies = self.server.complete_together(list(requests.values()))
            for (name, request), reply in zip(requests.items(), replies, strict=True):
                self._keep(Exchange(name, request, reply))
            return
        pool = ThreadPoolExecutor(len(requests))
        futures = {name: pool.submit(self.server.complete, r) for name, r in requests.items()}
        pool.shutdown(wait=False)  # Ctrl-C must not wait for a server that hangs.
        try:
            errors = [future.exception() for future in futures.values()]
        finally:
            for name, future in futures.items():
                if future.done() and future.exception() is None:
                    self._keep(Exchange(name, requests[name], future.result()))
        with self._refusal_explained(max(map(_size, requests.values()))):
            for error in filter(None, errors):
                raise error

    @contextlib.contextmanager
    def _refusal_explained(self, size: int) -> Iterator[None]:
        """The words of a refusal vary too much to tell a long prompt from a server that broke."""
        self.last_size = size
        try:
            yield
        except UnsupportedError as error:
            if not error.curl or self._first_answered is None:
                raise
            try:
                self.server.complete(replace(self._first_answered, max_tokens=1))
            except UnsupportedError:
                raise ServerError(f"it now refuses what it answered before: {error}") from None
            if size > self._longest_answered:
                raise PromptTooLongError(str(error), error.curl) from None
            raise

    def _keep(self, exchange: Exchange) -> Exchange:
        self._first_answered = self._first_answered or exchange.request
        self._longest_answered = max(self._longest_answered, _size(exchange.request))
        self.transcript.exchanges[exchange.name] = exchange
        return exchange

    def fitted(self, length: int, max_tokens: int) -> tuple[int, int]:
        """A prompt's length and its output's, both made smaller if the context is short."""
        scale = min(self.context / (length + max_tokens), 1)
        return max(int(length * scale), min(length, 6)), int(max_tokens * scale)


def _size(request: Request) -> int:
    prompt = request.prompt
    return len(prompt.split() if isinstance(prompt, str) else prompt) + request.max_tokens


def corpus_for(server: Server, subject: Subject | None, tokenizer: Any, seed: int) -> Corpus:
    if tokenizer is not None and (corpus := Corpus.of_tokenizer(tokenizer, seed)):
        return corpus
    if subject is not None:
        if not server.info.takes_ids and subject.tokenizer is None:
            raise ValueError(
                f"this server takes only text, and {subject.tokenizer_error}: pass a tokenizer"
            )
        ids = range(min(subject.reference.vocab_size, _MOST_WORDS))
        return Corpus.of_ids((token for token in ids if token not in subject.special_ids), seed)
    if not server.info.takes_ids:
        return Corpus.of_words(seed)
    try:
        return Corpus.of_server(lambda text: _ids_of(server, text), seed)
    except UnsupportedError:  # An engine may run without a tokenizer.
        return Corpus.of_ids(_COMMON_IDS, seed)


def _ids_of(server: Server, text: str) -> list[int]:
    return server.complete(Request(text, 1, use_cache=False)).prompt
