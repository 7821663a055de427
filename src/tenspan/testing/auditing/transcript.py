"""All that an engine was asked and what it answered, and the run in which that is saved."""

import dataclasses
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tenspan._core.errors import FormatError
from tenspan.testing.runs import Run, holds_run, require_replaceable
from tenspan.testing.servers import ChatPrompt, Reply, Request, ServerInfo

_FORMAT, _META_KEY = 1, "audit"
_IN_RUN = ("prompt", "tokens", "top_log_probs")  # The run itself holds these parts of a reply.
_ADDED_TOKENS = 2  # A server may add or drop this many tokens at a prompt's ends.


class Exchange(NamedTuple):
    """A request and its reply. The name is the probe, the request's role and a label, with "/"."""

    name: str
    request: Request
    reply: Reply

    @property
    def probe(self) -> str:
        return self.name.split("/")[0]

    @property
    def role(self) -> str:
        return self.name.split("/")[1]

    @property
    def label(self) -> str:
        return self.name.split("/")[2]

    @property
    def first_position(self) -> int:
        """That of the token whose row chose the first new one."""
        return len(self.reply.prompt) - 1

    @property
    def last_position(self) -> int:
        return self.first_position + len(self.reply.tokens) - 1

    @property
    def given_count(self) -> int:
        """The number of tokens that the server says it gave the model."""
        reply = self.reply
        return len(reply.prompt) if reply.prompt_count is None else reply.prompt_count

    @property
    def has_prompt(self) -> bool:
        """Whether it is known which ids the model was given."""
        return 0 < self.given_count == len(self.reply.prompt)

    @property
    def is_scorable(self) -> bool:
        return bool(self.reply.tokens) and self.has_prompt

    def is_truncated(self, info: ServerInfo) -> bool:
        if isinstance(sent := self.request.prompt, str):
            return False
        # Ids that go as text may be split into somewhat fewer tokens.
        least = len(sent) * (1 if info.takes_ids else 0.9) - _ADDED_TOKENS
        return 0 < self.given_count < least


class Cut(NamedTuple):
    """The lengths of a prompt that a server shortened without an error."""

    sent: int
    given: int
    curl: str

    def __str__(self) -> str:
        return f"cut a prompt of {self.sent:,} tokens to {self.given:,}"


class Chat(NamedTuple):
    messages: list[dict[str, str]]
    prompt: ChatPrompt


@dataclass
class Transcript:
    """`has_ids` is false if the tokens are only names for texts, which no model can score."""

    info: ServerInfo
    has_ids: bool = True
    exchanges: dict[str, Exchange] = field(default_factory=dict)
    chats: list[Chat] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    # Each probe that was sent whole, could not be sent, or was cut short by an error.
    sent: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    started: float = field(default_factory=time.time)  # Some chat templates hold the date.

    def of(self, probe: str, *roles: str) -> list[Exchange]:
        """The probe's exchanges, in the order in which they were sent."""
        own = (each for each in self.exchanges.values() if each.probe == probe)
        return [each for each in own if not roles or each.role in roles]

    def forget(self, probe: str) -> None:
        for exchange in self.of(probe):
            del self.exchanges[exchange.name]

    def tokens(self, probe: str) -> list[int]:
        """The ids that the model was given or chose in a probe."""
        return [token for _, _, reply in self.of(probe) for token in reply.prompt + reply.tokens]

    def save(self, folder: Path) -> None:
        run = Run({name: each.reply.prompt for name, each in self.exchanges.items()})
        for name, (_, _, reply) in self.exchanges.items():
            values = reply.top_log_probs or [{}] * len(reply.tokens)
            run.add(name, reply.tokens, top_log_probs=values)
        run.meta[_META_KEY] = {
            "format": _FORMAT,
            "server": dataclasses.asdict(self.info),
            "has_ids": self.has_ids,
            "exchanges": {name: _described(each) for name, each in self.exchanges.items()},
            "chats": [[messages, dataclasses.asdict(prompt)] for messages, prompt in self.chats],
            "cuts": [list(cut) for cut in self.cuts],
            "sent": self.sent,
            "skipped": self.skipped,
            "errors": self.errors,
            "started": self.started,
        }
        run.save(folder)

    @staticmethod
    def load(folder: Path) -> "Transcript":
        run = Run.load(folder)
        if (saved := run.meta.get(_META_KEY)) is None:
            raise ValueError(
                f"{folder} holds a run that no audit saved: check it with `tenspan verify`"
            )
        try:
            if saved["format"] != _FORMAT:
                raise ValueError(f"its format is not {_FORMAT}, so a later tenspan may read it")
            exchanges = saved["exchanges"].items()
            return Transcript(
                ServerInfo(**saved["server"]),
                saved["has_ids"],
                {name: _exchange(run, name, each) for name, each in exchanges},
                [Chat(messages, ChatPrompt(**prompt)) for messages, prompt in saved["chats"]],
                [Cut(*cut) for cut in saved["cuts"]],
                list(saved["sent"]),
                dict(saved["skipped"]),
                dict(saved["errors"]),
                float(saved["started"]),
            )
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise FormatError(f"{folder}: cannot read its audit: {error!r}") from error


def require_savable(folder: Path) -> None:
    """An earlier audit may be replaced, but a golden or an engine's run may not."""
    require_replaceable(folder)
    if holds_run(folder) and _META_KEY not in Run.load(folder).meta:
        raise ValueError(f"{folder} holds a run that no audit saved: save the replies elsewhere")


def _described(exchange: Exchange) -> dict[str, Any]:
    _, request, reply = exchange
    asked = vars(request) | {"logit_bias": list(request.logit_bias.items())}
    if request.prompt == reply.prompt:
        del asked["prompt"]
    return {
        "request": asked,
        "reply": {name: value for name, value in vars(reply).items() if name not in _IN_RUN},
        "has_values": reply.top_log_probs is not None,
    }


def _exchange(run: Run, name: str, saved: dict[str, Any]) -> Exchange:
    if name.count("/") != 2:
        raise ValueError(f"{name} is not the name of a probe's request")
    prompt, output = run.prompts[name], run[name]
    asked: dict[str, Any] = {"prompt": prompt, **saved["request"]}
    asked["logit_bias"] = dict(asked["logit_bias"])
    values = (output.top_log_probs or []) if saved["has_values"] else None
    return Exchange(
        name,
        Request(**asked),
        Reply(prompt, output.tokens, values, **saved["reply"]),
    )
