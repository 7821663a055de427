"""llama.cpp's llama-server, through its own `/completion`."""

from tenspan.testing.servers.client import Body, Client, Generation, Link, Prompt, without_nulls
from tenspan.testing.servers.fields import Field
from tenspan.testing.servers.messages import ChatPrompt, Finish, Messages, Request
from tenspan.testing.servers.steps import chat_steps

_FINISHES: dict[str, Finish] = {"limit": "length", "eos": "stop"}


class LlamaServer(Client):
    path, owner = "/completion", "llamacpp"

    def __init__(self, link: Link) -> None:
        # This is one slot's context, which may be a part of the whole.
        context = link.look_up("/props")["default_generation_settings"]["n_ctx"].size()
        vocab_size = link.card["meta"]["n_vocab"].size()
        super().__init__(
            link, link.info("llama-server", context_length=context, vocab_size=vocab_size)
        )

    def body(self, request: Request, prompt: Prompt) -> Body:
        return without_nulls(
            {
                "model": self.link.model,
                "n_predict": request.max_tokens,
                # Every other sampler is off. By default the temperature would come last.
                "samplers": ["temperature", "top_k", "top_p"],
                "temperature": request.temperature,
                "top_k": request.top_k or 0,
                "top_p": request.top_p,
                "mirostat": 0,
                "dynatemp_range": 0,
                "seed": request.seed,
                "logit_bias": list(request.logit_bias.items()),
                "ignore_eos": False,  # It would ban the end tokens, and so change the choices.
                "stop": [],
                "n_probs": request.top_log_probs,
                "post_sampling_probs": False,
                "return_tokens": True,
                "cache_prompt": request.use_cache,
                "prompt": prompt,
            }
        )

    def read(self, reply: Field, request: Request) -> Generation:
        steps = chat_steps(reply["completion_probabilities"]) or []
        return Generation(
            text=reply["content"].text(),
            finish=_FINISHES.get(reply["stop_type"].optional_text(), "other"),
            # A token that speculative decoding accepted has no candidates, and a made-up value.
            steps=[step for step in steps if step.top],
            tokens=reply["tokens"].ids(),
            prompt_count=reply["tokens_evaluated"].size(),
            cached_count=reply["timings"]["cache_n"].optional_count(),
            new_count=reply["tokens_predicted"].size(),
        )

    def tokenised(self, text: str) -> list[int]:
        body = {"model": self.link.model, "add_special": True, "content": text}
        return self.ask("/tokenize", body)["tokens"].ids()

    def chat_prompt(self, messages: Messages) -> ChatPrompt:
        body = {"model": self.link.model, "messages": list(map(dict, messages))}
        reply = self.ask("/apply-template", body)
        ids = self.tokenised(text := reply["prompt"].text())
        return ChatPrompt(ids, len(ids), self.link.transport.key.hidden_in(text), reply.curl)
