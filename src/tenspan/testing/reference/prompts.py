"""Turning prompts into token ids. A prompt is text, a list of chat messages, or ids already."""

import io
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tenspan.io.opened import quoted
from tenspan.testing.runs import RequestId, by_request, describe

_MESSAGE = '{"role": "user", "content": "Hi"}'
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) and "role" in value


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and all(map(is_message, prompt))


def needs_tokenizer(prompt: object) -> bool:
    return isinstance(prompt, str) or is_chat(prompt)


def checked_prompts(prompts: Iterable[Any] | Mapping[Any, Any]) -> dict[RequestId, Any]:
    """Each request's prompt. This needs no tokenizer, so it can come before a model is loaded."""
    if isinstance(prompts, os.PathLike | io.IOBase):
        raise TypeError("prompts must be a list of prompts, not a file: `tenspan record` reads one")
    if isinstance(prompts, Mapping):
        if is_message(prompts) and "content" in prompts:
            raise ValueError(f"the prompts are one chat message: put it in a list, [{_MESSAGE}]")
        if "input_ids" in prompts and len(prompts) > 1:
            raise ValueError("the prompts are a tokenizer's output: pass its unpadded input_ids")
        if "model" in prompts and prompts.keys() & {"prompt", "messages"}:
            raise ValueError("the prompts are a request's body: pass a list of its prompt alone")
    found = by_request(prompts)
    if not isinstance(prompts, Mapping) and is_chat(messages := list(found.values())):
        if len(messages) > 1 and all(message["role"] == "user" for message in messages):
            raise ValueError(
                "these user messages could be one conversation or several: "
                f"put each conversation in a list of its own, [[{_MESSAGE}], ...]"
            )
        found = {0: messages}
    if not found:
        raise ValueError("there are no prompts to record")
    for request, prompt in found.items():
        if is_chat(prompt):
            found[request] = _checked_chat(describe(request), prompt)
        elif isinstance(prompt, Mapping) and "input_ids" in prompt:
            raise ValueError(f"{describe(request)} is a tokenizer's output: pass its input_ids")
        elif _has_objects_or_text(prompt):
            raise ValueError(
                f"the prompt of {describe(request)} must be text, a list of token ids, "
                f"or a list of chat messages such as [{_MESSAGE}]"
            )
        texts = [m.get("content") for m in found[request]] if is_chat(prompt) else [prompt]
        if any(isinstance(text, str) and _SURROGATE.search(text) for text in texts):
            raise ValueError(
                f"the prompt of {describe(request)} has half of a UTF-16 surrogate pair, as when "
                "text is cut inside an emoji: remove it"
            )
    return found


def _has_objects_or_text(prompt: object) -> bool:
    if isinstance(prompt, list | tuple):
        return any(isinstance(item, str | Mapping | None) for item in prompt)
    return isinstance(prompt, Mapping | None)


def _checked_chat(what: str, messages: Any) -> list[dict[str, Any]]:
    """The messages, each with its content as one string."""
    if messages[-1]["role"] == "assistant":
        raise ValueError(
            f"{what} ends with the assistant's message, which the model could continue or follow: "
            "remove that message, or apply the chat template yourself and pass the text"
        )
    checked = []
    for message in messages:
        # Models have roles of their own, but a template would copy "User" in as it is typed.
        if not re.fullmatch("[a-z_]+", str(role := message["role"])):
            raise ValueError(
                f"{what} has the role {quoted(role)}: use a lower-case word, as 'user'"
            )
        match message:
            case {"content": str()} | {"tool_calls": [_, *_]} if not message.get("images"):
                checked.append(dict(message))
            case {"content": [{"type": "text", "text": str(text)}]}:
                checked.append({**message, "content": text})
            case _:
                raise ValueError(
                    f"{what} has a message whose content is not one text: "
                    "give it as a string, without images or audio"
                )
    return checked


def encode(request: RequestId, prompt: Any, tokenizer: Any, **variables: Any) -> Any:
    """`variables` are for the chat template."""
    if isinstance(prompt, str):
        return _encode_text(prompt, tokenizer)
    if is_chat(prompt):
        text = _apply_template(describe(request), prompt, tokenizer, variables)
        return tokenizer.encode(text, add_special_tokens=False)
    return prompt


def _encode_text(text: str, tokenizer: Any) -> Any:
    """Adds the tokenizer's start and end tokens, unless the text has them from a chat template."""
    whole = tokenizer.encode(text)
    if not hasattr(tokenizer, "all_special_ids"):  # not a Hugging Face tokenizer
        return getattr(whole, "ids", whole)  # The tokenizers library gives an Encoding.
    bare = tokenizer.encode(text, add_special_tokens=False)
    for at in range(len(whole) - len(bare) + 1):
        if whole[at : at + len(bare)] == bare:
            start, end = whole[:at], whole[at + len(bare) :]
            has_start, has_end = bare[: len(start)] == start, bare[-len(end) :] == end
            return ([] if has_start else start) + bare + ([] if has_end else end)
    return whole


def _apply_template(
    what: str, messages: list[dict[str, Any]], tokenizer: Any, variables: dict[str, Any]
) -> str:
    import jinja2  # only here, so that `verify` starts without it

    if not getattr(tokenizer, "chat_template", None):
        raise ValueError(
            f"{what} is chat messages, but the tokenizer has no chat template: "
            "pass text, or the tokenizer of an instruction-tuned model"
        )

    def rendered(chat: list[dict[str, Any]], in_parts: bool) -> str:
        if in_parts:
            chat = [m | {"content": [{"type": "text", "text": m.get("content")}]} for m in chat]
        try:
            options = {"add_generation_prompt": True, "tokenize": False} | variables
            return str(tokenizer.apply_chat_template(chat, **options))
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses {what}: {error}") from error

    # Falcon's template joins a message's paragraphs, so only a mark shows that a message is used.
    marks = {n: f"mark{n}here" for n, m in enumerate(messages) if m["role"] == "user"}
    marked = [
        m | {"content": f"{m['content']} {marks[n]}"} if n in marks else m
        for n, m in enumerate(messages)
    ]
    # Some templates, such as LLaVA's, take only lists of parts, and silently drop a string.
    for in_parts in (False, True):
        if all(map(rendered(marked, in_parts).__contains__, marks.values())):
            return rendered(messages, in_parts)
    raise ValueError(
        f"the chat template leaves out a user's message of {what}: "
        "apply the template yourself and pass the text"
    )
