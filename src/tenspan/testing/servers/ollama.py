"""Ollama, through its own `/api/generate`, which takes and gives only text."""

import dataclasses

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
from tenspan.testing.servers.steps import chat_steps

_MOST_LOG_PROBS = 20


class Ollama(Client):
    """It sends no option that would make Ollama load the model again, such as `num_ctx`."""

    path = "/api/generate"

    def __init__(self, link: Link) -> None:
        facts = {"takes_ids": False, "can_avoid_cache": False, "has_own_system_message": True}
        super().__init__(link, link.info("Ollama", **facts))
        # A request without a prompt loads the model, and only a loaded one has a context.
        self.ask(self.path, {"model": link.model, "stream": False})
        for loaded in link.look_up("/api/ps")["models"].optional_items():
            if loaded["model"].value == link.model:
                context = loaded["context_length"].size()
                self.info = dataclasses.replace(self.info, context_length=context)

    @staticmethod
    def answers(link: Link) -> bool:
        """Its model cards name whoever published the model, so they do not give it away."""
        return bool(link.look_up("/api/version")["version"] and link.look_up("/api/ps"))

    def body(self, request: Request, prompt: Prompt) -> Body:
        if request.logit_bias:
            raise UnsupportedError("Ollama has no logit bias")
        options: Body = {
            "num_predict": request.max_tokens,
            "temperature": request.temperature,
            "top_k": request.top_k or 0,
            "top_p": request.top_p,
            "min_p": 0,
            "typical_p": 1,
            "repeat_penalty": 1,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "seed": request.seed,
            "stop": [],
        }
        return {
            "model": self.link.model,
            "raw": True,
            "stream": False,
            "truncate": False,
            "shift": False,
            "logprobs": request.top_log_probs > 0,
            "top_logprobs": min(request.top_log_probs, _MOST_LOG_PROBS),
            "options": without_nulls(options),
            "prompt": prompt,
        }

    def read(self, reply: Field, request: Request) -> Generation:
        if reply["done"].value is not True:
            raise reply["done"].malformed("is not true, so the generation broke off")
        return Generation(
            text=reply["thinking"].optional_text() + reply["response"].text(),
            finish=finish_of(reply["done_reason"]),
            steps=chat_steps(reply["logprobs"]),
            prompt_count=reply["prompt_eval_count"].size(),
            new_count=reply["eval_count"].size(),
        )

    def chat_prompt(self, messages: Messages) -> ChatPrompt:
        body = {"model": self.link.model, "stream": False, "options": {"num_predict": 1}}
        body["messages"] = list(map(dict, messages))
        reply = self.ask("/api/chat", body)
        rendered = self.ask("/api/chat", body | {"_debug_render_only": True})
        text = rendered["_debug_info"]["rendered_template"].optional_text()
        shown = self.link.transport.key.hidden_in(text) or None
        return ChatPrompt(None, reply["prompt_eval_count"].count(), shown, reply.curl)
