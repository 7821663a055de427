"""SGLang, through its own `/generate`."""

from tenspan.testing.servers.client import (
    Body,
    Client,
    Generation,
    Link,
    Prompt,
    cache_salt,
    finish_of,
    without_nulls,
)
from tenspan.testing.servers.errors import ServerError
from tenspan.testing.servers.fields import Field
from tenspan.testing.servers.messages import ChatPrompt, Messages, Request
from tenspan.testing.servers.openai import templated
from tenspan.testing.servers.steps import Step, Token


class SGLang(Client):
    path, owner = "/generate", "sglang"

    def __init__(self, link: Link) -> None:
        context = link.card["max_model_len"].size()
        # Its scheduler keeps a few slots of the context for itself.
        super().__init__(link, link.info("SGLang", context_length=context and context - 8))

    def body(self, request: Request, prompt: Prompt) -> Body:
        settings = {
            "max_new_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_k": request.top_k or -1,
            "top_p": request.top_p,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "sampling_seed": request.seed,
            "logit_bias": {str(token): bias for token, bias in request.logit_bias.items()} or None,
            "ignore_eos": request.ignore_end,
            "skip_special_tokens": False,
        }
        return cache_salt(request) | {
            "sampling_params": without_nulls(settings),
            "return_logprob": True,
            "top_logprobs_num": request.top_log_probs,
            "logprob_start_len": -1,  # With 0, it would compute the whole prompt again.
            "text" if isinstance(prompt, str) else "input_ids": prompt,
        }

    def read(self, reply: Field, request: Request) -> Generation:
        meta = reply["meta_info"]
        if (reason := meta["finish_reason"])["type"].value == "abort":
            said = self.link.transport.key.quoted(reason["message"].optional_text())
            raise ServerError(f'the server aborted the request: "{said}"', reply.curl)
        chosen, tops = meta["output_token_logprobs"].items(), meta["output_top_logprobs"]
        steps = [
            Step(*_candidate(entry), list(map(_candidate, tops[step].optional_items())))
            for step, entry in enumerate(chosen)
        ]
        return Generation(
            text=reply["text"].optional_text(),
            finish=finish_of(reason["type"]),
            steps=steps,
            tokens=[entry[1].count() for entry in chosen],
            prompt_count=meta["prompt_tokens"].size(),
            cached_count=meta["cached_tokens"].optional_count(),
            new_count=meta["completion_tokens"].size(),
        )

    def chat_prompt(self, messages: Messages) -> ChatPrompt:
        return templated(self, messages, {"return_prompt_token_ids": True})


def _candidate(entry: Field) -> tuple[Token, float]:
    return entry[1].count(), entry[0].log_prob()
