"""What is asked of a server and what it answers, in the same terms for every kind of server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

Finish = Literal["length", "stop", "other"]
Messages = Sequence[Mapping[str, str]]


@dataclass(frozen=True)
class Request:
    """One generation. Every setting is sent, because servers fill in defaults of their own."""

    # Ids include any start token. A server that takes only text is sent their text.
    prompt: Sequence[int] | str
    max_tokens: int
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    top_log_probs: int = 10
    # A server that can only ban end tokens, which changes its choices, stops at one all the same.
    ignore_end: bool = True
    # With False, nothing that an earlier request left in the prefix cache is used.
    use_cache: bool = True
    logit_bias: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    """What a server generated. Its text is untrusted, and its values are as they came."""

    # The ids that the model was given. They differ from the request's if they went as text.
    prompt: list[int]
    # The ids end early if only text came back and a step's token was ambiguous.
    tokens: list[int]
    # A mapping for each of `tokens`, empty where the server gave none. A null is kept as a NaN.
    # Some servers give a sample's values after the temperature, and others before it.
    top_log_probs: list[dict[int, float]] | None
    text: str
    finish: Finish
    curl: str
    # Only the whole text came back, so the server may have split it into other tokens than these.
    retokenised: bool = False
    # The server's own counts of the prompt's tokens, of those that it had cached, and of new ones.
    prompt_count: int | None = None
    cached_count: int | None = None
    new_count: int | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class ChatPrompt:
    """What the server's chat template made of some messages, as far as the server tells."""

    ids: list[int] | None
    count: int
    text: str | None
    curl: str


@dataclass(frozen=True)
class ServerInfo:
    """What a server says of itself, and what its kind can do."""

    kind: str
    url: str
    model: str
    context_length: int | None = None
    vocab_size: int | None = None
    takes_ids: bool = True
    can_avoid_cache: bool = True
    only_chats: bool = False
    # The default system message is a setting of the server, and no part of its chat template.
    has_own_system_message: bool = False


class Server(Protocol):
    """Any number of threads may call it at once."""

    info: ServerInfo

    def complete(self, request: Request) -> Reply: ...

    def chat_prompt(self, messages: Messages) -> ChatPrompt: ...
