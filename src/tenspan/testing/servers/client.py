"""What every kind of server shares: the path from a `Request` to a `Reply`."""

import contextlib
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from tenspan.testing.servers.errors import PromptTooLongError, StatusError, UnsupportedError
from tenspan.testing.servers.fields import Field
from tenspan.testing.servers.messages import (
    ChatPrompt,
    Finish,
    Messages,
    Reply,
    Request,
    ServerInfo,
)
from tenspan.testing.servers.steps import Step, resolve
from tenspan.testing.servers.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tenspan.testing.servers.transport import Transport

Body = dict[str, Any]
Prompt = list[int] | str

# A request's time allows for a queue and for loading the model, and then for a slow CPU.
BASE_SECONDS, SECONDS_A_PROMPT_TOKEN, SECONDS_A_NEW_TOKEN = 90.0, 0.1, 1.0

_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|too long|longer than|max_(model_len|seq_len|num_tokens)"
    r"|maximum (allowed |model |input |sequence )?length",
    re.IGNORECASE,
)


class Link(NamedTuple):
    """The way to one served model. `card` is its entry in `/v1/models`."""

    transport: "Transport"
    vocabulary: Vocabulary
    card: Field

    @property
    def model(self) -> str:
        return self.card["id"].text()

    @property
    def owner(self) -> object:
        return self.card["owned_by"].value

    def info(self, kind: str, **facts: Any) -> ServerInfo:
        model = self.transport.key.hidden_in(self.model)
        return ServerInfo(kind, self.transport.url, model, **facts)

    def look_up(self, path: str) -> Field:
        """A page that other kinds of server lack, and that a gateway may hide."""
        try:
            return self.transport.get(path)
        except StatusError as error:
            return Field(None, error.curl or "")


class Generation(NamedTuple):
    """What one kind of server's reply holds, with None for what it does not tell."""

    text: str
    finish: Finish
    steps: list[Step] | None
    tokens: list[int] | None = None
    prompt: list[int] | None = None
    prompt_count: int | None = None
    cached_count: int | None = None
    new_count: int | None = None


class Client(ABC):
    path: str

    def __init__(self, link: Link, info: ServerInfo) -> None:
        self.link, self.info = link, info

    @abstractmethod
    def body(self, request: Request, prompt: Prompt) -> Body: ...

    @abstractmethod
    def read(self, reply: Field, request: Request) -> Generation: ...

    @abstractmethod
    def chat_prompt(self, messages: Messages) -> ChatPrompt: ...

    def tokenised(self, text: str) -> list[int]:
        """The ids that a correct server of this kind gives the model for a prompt of text."""
        return self.link.vocabulary.encode(text)

    def ask(self, path: str, body: Body) -> Field:
        """A short request."""
        with _explained():
            return self.link.transport.post(path, body, BASE_SECONDS).json

    def complete(self, request: Request) -> Reply:
        prompt, ids = self._prompt(request)
        length, limit = len(ids or prompt), self.info.context_length
        if limit is not None and len(ids) + request.max_tokens > limit:
            raise PromptTooLongError(
                f"{len(ids)} tokens and {request.max_tokens} new ones do not fit in the server's "
                f"context of {limit}"
            )
        allowed = BASE_SECONDS + SECONDS_A_PROMPT_TOKEN * length
        allowed += SECONDS_A_NEW_TOKEN * request.max_tokens
        with _explained():
            reply, seconds = self.link.transport.post(
                self.path, self.body(request, prompt), allowed
            )
        made = self.read(reply, request)
        tokens, tops = self._tokens(made, ids, reply)
        if len(made.tokens or made.steps or ()) > request.max_tokens:
            raise reply.malformed(f"has more than the {request.max_tokens} tokens asked for")
        if not (made.tokens or made.steps or made.text or made.new_count or made.finish == "stop"):
            raise reply.malformed("has no new token")
        return Reply(
            prompt=ids if made.prompt is None else made.prompt,
            tokens=tokens,
            top_log_probs=tops if request.top_log_probs else None,
            text=self.link.transport.key.hidden_in(made.text),
            finish=made.finish,
            curl=reply.curl,
            retokenised=made.tokens is None and not made.steps,
            prompt_count=made.prompt_count,
            cached_count=made.cached_count,
            new_count=made.new_count or (len(made.tokens) if made.tokens else None),
            seconds=seconds,
        )

    def _prompt(self, request: Request) -> tuple[Prompt, list[int]]:
        """What to send, and the ids that the model should get."""
        given, vocabulary = request.prompt, self.link.vocabulary
        if isinstance(given, str):
            return given, self.tokenised(given)
        ids = [int(token) for token in given]
        if self.info.takes_ids:
            return ids, ids
        text = vocabulary.prompt_text(ids)
        return text, self.tokenised(text)

    def _tokens(
        self, made: Generation, prompt: list[int], reply: Field
    ) -> tuple[list[int], list[dict[int, float]] | None]:
        vocabulary = self.link.vocabulary
        if made.steps:
            return resolve(made.steps, made.tokens, vocabulary, reply)
        if made.tokens is not None:
            return made.tokens, None
        tokens = vocabulary.continuation(prompt, made.text)
        # Another number of tokens means another split. An end token may count, and has no text.
        counts = None, len(tokens), len(tokens) + (made.finish == "stop")
        return (tokens if made.new_count in counts or not vocabulary else []), None


def finish_of(reason: Field) -> Finish:
    return "length" if reason.value == "length" else "stop" if reason.value == "stop" else "other"


def cache_salt(request: Request) -> Body:
    """Only requests with the same salt share cached blocks."""
    return {} if request.use_cache else {"cache_salt": secrets.token_hex(16)}


def without_nulls(body: Body) -> Body:
    return {name: value for name, value in body.items() if value is not None}


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except StatusError as error:
        if error.status == 413 or (error.status != 429 and _TOO_LONG.search(error.said)):
            raise PromptTooLongError(str(error), error.curl) from None
        if error.is_refusal:
            raise UnsupportedError(str(error), error.curl) from None
        raise
