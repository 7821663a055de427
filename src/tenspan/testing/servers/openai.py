"""OpenAI's completions and chat, the last resort, on which vLLM and trtllm-serve also build."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tenspan.testing.servers.client import (
    Body,
    Client,
    Generation,
    Link,
    Prompt,
    finish_of,
    without_nulls,
)
from tenspan.testing.servers.errors import UnsupportedError
from tenspan.testing.servers.fields import Field
from tenspan.testing.servers.messages import ChatPrompt, Messages, Request
from tenspan.testing.servers.steps import chat_steps, completion_steps

CHAT_PATH = "/v1/chat/completions"

_CONTEXT_NAMES = ("max_model_len", "context_length", "context_window")


class Dialect(NamedTuple):
    """The fields that a kind of server adds to OpenAI's requests."""

    kind: str
    owner: str | None  # what it writes as `owned_by` in `/v1/models`
    settings: Callable[[Request], Body]
    template_settings: Body


class Terms(NamedTuple):
    """How much of the protocol one server speaks."""

    dialect: Dialect
    takes_ids: bool
    most_log_probs: int
    # Many servers accept fields that they do not know, and ignore them.
    obeys_dialect: bool = False


PLAIN = Dialect("OpenAI", None, lambda request: {}, {})


class Completions(Client):
    path, plain_kind = "/v1/completions", "OpenAI completions"

    def __init__(self, link: Link, terms: Terms) -> None:
        salted = terms.dialect.settings(Request("", 1, use_cache=False))
        info = link.info(
            terms.dialect.kind if terms.obeys_dialect else self.plain_kind,
            context_length=next(filter(None, (link.card[n].size() for n in _CONTEXT_NAMES)), None),
            takes_ids=terms.takes_ids,
            can_avoid_cache=terms.obeys_dialect and "cache_salt" in salted,
            only_chats=self.path == CHAT_PATH,
        )
        super().__init__(link, info)
        self.terms = terms

    def settings(self, request: Request) -> Body:
        if request.top_k is not None and not self.terms.obeys_dialect:
            raise UnsupportedError("OpenAI's protocol has no top-k")
        bias = {str(token): value for token, value in request.logit_bias.items()}
        settings = {
            "model": self.link.model,
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "frequency_penalty": 0,
            "presence_penalty": 0,
            "seed": request.seed,
            "logit_bias": bias or None,
            "stream": False,
        }
        return without_nulls(settings) | self.terms.dialect.settings(request)

    def body(self, request: Request, prompt: Prompt) -> Body:
        count = min(request.top_log_probs, self.terms.most_log_probs)
        return self.settings(request) | ({"logprobs": count} if count else {}) | {"prompt": prompt}

    def read(self, reply: Field, request: Request) -> Generation:
        choice = reply["choices"][0]
        tokens, prompt = choice["token_ids"], choice["prompt_token_ids"]
        has_ids = bool(tokens or choice["logprobs"])
        return Generation(
            text=choice["text"].optional_text() if has_ids else choice["text"].text(),
            finish=finish_of(choice["finish_reason"]),
            steps=completion_steps(choice["logprobs"]),
            tokens=tokens.ids() if tokens else None,
            prompt=prompt.ids() if prompt else None,
            **_counts(reply),
        )

    def chat_prompt(self, messages: Messages) -> ChatPrompt:
        return templated(self, messages, self.terms.dialect.template_settings)


class Chat(Completions):
    """A prompt goes as a user's message, so the model gets it inside the chat template."""

    path, plain_kind = CHAT_PATH, "OpenAI chat"

    def tokenised(self, text: str) -> list[int]:
        return self.link.vocabulary.encode_chat([{"role": "user", "content": text}])

    def body(self, request: Request, prompt: Prompt) -> Body:
        count = min(request.top_log_probs, self.terms.most_log_probs)
        log_probs = {"logprobs": True, "top_logprobs": count} if count else {}
        messages = [{"role": "user", "content": prompt}]
        return self.settings(request) | log_probs | {"messages": messages}

    def read(self, reply: Field, request: Request) -> Generation:
        choice = reply["choices"][0]
        message = choice["message"]
        message.pairs()  # It must be there, though its content may be null.
        if message["reasoning"].value or message["reasoning_content"].value:
            raise UnsupportedError("the server only chats, and takes the reasoning out", reply.curl)
        return Generation(
            text=message["content"].optional_text(),
            finish=finish_of(choice["finish_reason"]),
            steps=chat_steps(choice["logprobs"]["content"]),
            **_counts(reply),
        )


def templated(client: Client, messages: Messages, extras: Body) -> ChatPrompt:
    """Asks for one token of a chat, to learn what the server made of its messages."""
    body = {"model": client.link.model, "max_tokens": 1, "temperature": 0, "stream": False}
    reply = client.ask(CHAT_PATH, body | extras | {"messages": list(map(dict, messages))})
    if ids := reply["prompt_token_ids"] or reply["choices"][0]["prompt_token_ids"]:
        return ChatPrompt(ids.ids(), len(ids.items()), None, reply.curl)
    if count := reply["usage"]["prompt_tokens"].size():
        return ChatPrompt(None, count, None, reply.curl)
    raise UnsupportedError("the server does not tell what its chat template makes", reply.curl)


def _counts(reply: Field) -> dict[str, Any]:
    usage = reply["usage"]
    return {
        "prompt_count": usage["prompt_tokens"].size(),
        "cached_count": usage["prompt_tokens_details"]["cached_tokens"].optional_count(),
        "new_count": usage["completion_tokens"].size(),
    }
