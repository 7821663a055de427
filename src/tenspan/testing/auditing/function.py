"""An engine in the same process, in the terms in which a server is asked."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tenspan.io.opened import quoted
from tenspan.testing.runs import Run, shape_faults
from tenspan.testing.servers import ChatPrompt, Reply, Request, ServerInfo, UnsupportedError

_FORM = (
    'a list with a {"tokens": [...], "top_log_probs": [{token: log_prob}, ...]} for each request'
)


class Function:
    """`generate` takes a list of requests, so that a batch needs no threads."""

    def __init__(self, generate: Callable[[list[Request]], Any]) -> None:
        self._generate = generate
        name = getattr(generate, "__name__", type(generate).__name__)
        self.info = ServerInfo("function", "", name)

    def complete(self, request: Request) -> Reply:
        return self.complete_together([request])[0]

    def complete_together(self, requests: list[Request]) -> list[Reply]:
        if any(isinstance(request.prompt, str) for request in requests):
            raise UnsupportedError("a function is given only token ids")
        start = time.perf_counter()
        results = self._generate(list(requests))
        seconds = time.perf_counter() - start
        if not isinstance(results, Sequence) or len(results) != len(requests):
            raise TypeError(f"the engine must return {_FORM}, not {quoted(results)}")
        return [_reply(*pair, seconds) for pair in zip(requests, results, strict=True)]

    def chat_prompt(self, messages: Sequence[Mapping[str, str]]) -> ChatPrompt:
        if (template := getattr(self._generate, "chat_prompt", None)) is None:
            raise UnsupportedError("the engine has no chat_prompt method")
        ids = Run([template([dict(message) for message in messages])]).prompts[0]
        return ChatPrompt(ids, len(ids), None, "")


def _reply(request: Request, result: object, seconds: float) -> Reply:
    if not isinstance(result, Mapping) or {"tokens"} != result.keys() - {"top_log_probs"}:
        raise TypeError(f"the engine must return {_FORM}, not {quoted(result)}")
    run = Run([request.prompt])
    run.add(0, result["tokens"], top_log_probs=result.get("top_log_probs"))
    prompt, output = run.prompts[0], run[0]
    for fault in shape_faults(output, len(prompt)):
        raise ValueError(f"in the engine's result, {fault.message}")
    is_short = len(output.tokens) < request.max_tokens
    finish: Any = "stop" if is_short else "length"
    counts: Any = {"new_count": len(output.tokens), "seconds": seconds}
    return Reply(prompt, output.tokens, output.top_log_probs, "", finish, "", **counts)
