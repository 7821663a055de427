"""Local servers that speak each kind's protocol, written from its source, in front of an engine.

An engine is what `audit` takes as a function. Requests that arrive together are one batch.
"""

import contextlib
import json
import threading
import time
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import numpy as np

from tenspan.testing.servers import Request


class Raw(NamedTuple):
    """A reply that is not plain JSON. `length` is what its header claims."""

    status: int
    content: bytes = b""
    headers: tuple = ()
    length: int | None = None


class Refusal(Exception):
    pass


def toy_engine(requests):
    """It needs no model. Its log-probs depend on the last two tokens."""
    replies = []
    for request in requests:
        seen, tops, random = list(request.prompt), [], np.random.default_rng(request.seed or 0)
        for _ in range(request.max_tokens):
            row = np.random.default_rng(seen[-2:]).normal(0, 2, 64)
            row -= np.logaddexp.reduce(row)
            seen.append(int((row + request.temperature * random.gumbel(size=64)).argmax()))
            tops.append({int(t): row[t] for t in [*np.argsort(-row)[:10], seen[-1]]})
        replies.append({"tokens": seen[len(request.prompt) :], "top_log_probs": tops})
    return replies


@dataclass
class StandIn:
    """`tamper(path, body, reply)` may return another reply."""

    engine: object = toy_engine
    tokenizer: object = None
    context: int = 4096
    states_context: bool = True
    tamper: object = lambda path, body, reply: None
    received: list = field(default_factory=list)  # Each request's path, headers and body.

    owner = ""

    def __post_init__(self):
        self._waiting, self._lock = [], threading.Lock()

    def get(self, path):
        if path == "/v1/models":
            card = {"id": "served", "owned_by": self.owner}
            return {
                "data": [card | ({"max_model_len": self.context} if self.states_context else {})]
            }
        return None

    def post(self, path, body):
        return None

    def ids(self, prompt):
        if not isinstance(prompt, str):
            return prompt
        return self.tokenizer.encode(prompt) if self.tokenizer else [ord(c) % 64 for c in prompt]

    def text(self, *tokens):
        return self.tokenizer.decode(tokens) if self.tokenizer else "".join(f" {t}" for t in tokens)

    def generate(self, request):
        """The tokens, their top log-probs, and whether an end token stopped them."""
        if len(request.prompt) + request.max_tokens > self.context:
            raise Refusal(f"This model's maximum context length is {self.context} tokens.")
        self._waiting.append(job := [request])
        time.sleep(0.02 if request.max_tokens == 12 else 0)  # Only the batch probe asks for 12.
        with self._lock:
            if batch := [self._waiting.pop(0) for _ in range(len(self._waiting))]:
                for each, reply in zip(batch, self.engine([b[0] for b in batch]), strict=True):
                    each.append(reply)
        tokens = job[1]["tokens"]
        return tokens, job[1]["top_log_probs"], len(tokens) < request.max_tokens

    def request(self, prompt, count, settings, **others):
        """From the settings that OpenAI's protocol and its extensions have in common."""
        top_k = settings.get("top_k", 0)
        found = Request(
            self.ids(prompt),
            count,
            settings.get("temperature", 1.0),
            top_k if top_k > 0 else None,
            settings.get("top_p", 1.0),
            settings.get("seed"),
            ignore_end=settings.get("ignore_eos", False),
            use_cache="cache_salt" not in settings,
            logit_bias={int(t): bias for t, bias in dict(settings.get("logit_bias", {})).items()},
        )
        return replace(found, **others)

    def chat_entries(self, tokens, tops, **extras):
        def entry(token, value):
            text = self.text(token)
            own = dict.fromkeys(extras, token)
            return {"token": text, "bytes": list(text.encode()), "logprob": value, **own}

        return [
            entry(token, top[token]) | {"top_logprobs": [entry(*p) for p in list(top.items())[:10]]}
            for token, top in zip(tokens, tops, strict=True)
        ]


class OpenAI(StandIn):
    """It takes only text and OpenAI's own fields, and lists at most five candidates."""

    FIELDS = frozenset(
        [
            "model",
            "prompt",
            "messages",
            "max_tokens",
            "temperature",
            "top_p",
            "frequency_penalty",
            "presence_penalty",
            "seed",
            "logit_bias",
            "stream",
            "logprobs",
            "top_logprobs",
        ]
    )
    most_log_probs, takes_ids = 5, False

    def post(self, path, body):
        if unknown := body.keys() - self.FIELDS if self.FIELDS else ():
            raise Refusal(f"Extra inputs are not permitted: {unknown}")
        if path == "/v1/chat/completions":
            return self.chat(body)
        return self.completion(body) if path == "/v1/completions" else None

    def name(self, token, body):
        return self.text(token)

    def completion(self, body):
        count = body.get("logprobs") or 0
        if count > self.most_log_probs or not (self.takes_ids or isinstance(body["prompt"], str)):
            raise Refusal("The request is not valid.")
        request = self.request(body["prompt"], body["max_tokens"], body)
        tokens, tops, is_ended = self.generate(request)
        listed = [[*list(top)[:count], token] for token, top in zip(tokens, tops, strict=True)]
        log_probs = {
            "tokens": [self.name(token, body) for token in tokens],
            "token_logprobs": [top[token] for token, top in zip(tokens, tops, strict=True)],
            "top_logprobs": [
                {self.name(token, body): max(top[token], -9999.0) for token in own}
                for own, top in zip(listed, tops, strict=True)
            ],
        }
        choice = {"text": self.text(*tokens), "logprobs": log_probs if count else None}
        return self.reply(choice | self.extras(body, request, tokens), request, tokens, is_ended)

    def chat(self, body):
        if not hasattr(self.engine, "chat_prompt"):
            return None
        request = self.request(self.engine.chat_prompt(body["messages"]), body["max_tokens"], body)
        tokens, tops, is_ended = self.generate(request)
        choice = {"message": {"role": "assistant", "content": self.text(*tokens)}}
        if body.get("logprobs"):
            choice["logprobs"] = {"content": self.chat_entries(tokens, tops)}
        return self.reply(choice, request, tokens, is_ended)

    def extras(self, body, request, tokens):
        return {}

    def reply(self, choice, request, tokens, is_ended):
        usage = {"prompt_tokens": len(request.prompt), "completion_tokens": len(tokens)}
        finish = {"finish_reason": "stop" if is_ended else "length"}
        return {"choices": [choice | finish], "usage": usage}


class TextOnly(OpenAI):
    most_log_probs = 0


class ChatOnly(OpenAI):
    def completion(self, body):
        return None


class VLLM(OpenAI):
    owner, FIELDS, most_log_probs, takes_ids = "vllm", None, 20, True

    def name(self, token, body):
        return f"token_id:{token}" if body.get("return_tokens_as_token_ids") else self.text(token)

    def extras(self, body, request, tokens):
        ids = {"token_ids": tokens, "prompt_token_ids": request.prompt}
        return ids if body.get("return_token_ids") else {}

    def chat(self, body):
        if (reply := super().chat(body)) and body.get("return_token_ids"):
            reply["prompt_token_ids"] = self.engine.chat_prompt(body["messages"])
        return reply


class BareVLLM(VLLM):
    """It has no chat, and ignores the logit bias and the cache salt."""

    owner = "someone"

    def post(self, path, body):
        known = {n: value for n, value in body.items() if n not in ("logit_bias", "cache_salt")}
        return self.completion(known) if path == "/v1/completions" else None


class TrtllmServe(OpenAI):
    owner, most_log_probs, takes_ids = "tensorrt_llm", 20, True
    FIELDS = OpenAI.FIELDS | {"top_k", "min_p", "repetition_penalty", "ignore_eos", "detokenize"}
    FIELDS |= {"include_stop_str_in_output"}

    def extras(self, body, request, tokens):
        return {} if body.get("detokenize", True) else {"text": "", "token_ids": tokens}


class SGLang(OpenAI):
    owner, FIELDS = "sglang", None
    SETTINGS = frozenset(
        [
            "max_new_tokens",
            "temperature",
            "top_p",
            "top_k",
            "min_p",
            "frequency_penalty",
            "presence_penalty",
            "repetition_penalty",
            "ignore_eos",
            "skip_special_tokens",
            "logit_bias",
            "sampling_seed",
        ]
    )

    def post(self, path, body):
        if path != "/generate":
            return super().post(path, body)
        settings = body["sampling_params"]
        if settings.keys() - self.SETTINGS or settings.get("top_k") == 0:
            raise Refusal("The sampling parameters are not valid.")
        uses_cache = "cache_salt" not in body and body.get("logprob_start_len") != 0
        others = {"seed": settings.get("sampling_seed"), "use_cache": uses_cache}
        prompt = body.get("input_ids") or body["text"]
        request = self.request(prompt, settings["max_new_tokens"], settings, **others)
        tokens, tops, is_ended = self.generate(request)
        # A sample's values are those after the temperature, which roughly scales them.
        tops = [{t: v / (request.temperature or 1) for t, v in top.items()} for top in tops]
        meta = {
            "finish_reason": {"type": "stop" if is_ended else "length"},
            "prompt_tokens": len(request.prompt),
            "completion_tokens": len(tokens),
            "output_token_logprobs": [[o[t], t, None] for t, o in zip(tokens, tops, strict=True)],
            "output_top_logprobs": [[[v, t, None] for t, v in list(o.items())[:10]] for o in tops],
        }
        return {"text": self.text(*tokens), "output_ids": tokens, "meta_info": meta}

    def chat(self, body):
        if (reply := super().chat(body)) and body.get("return_prompt_token_ids"):
            reply["choices"][0]["prompt_token_ids"] = self.engine.chat_prompt(body["messages"])
        return reply


@contextlib.contextmanager
def serving(stand_in):
    """Its URL, until the block ends."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(None)

        def do_POST(self):
            self.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

        def answer(self, body):
            stand_in.received.append((self.path, dict(self.headers), body))
            try:
                reply = stand_in.get(self.path) if body is None else stand_in.post(self.path, body)
            except Refusal as refusal:
                reply = Raw(400, json.dumps({"error": {"message": str(refusal)}}).encode())
            reply = stand_in.tamper(self.path, body, reply) or reply or Raw(404)
            raw = reply if isinstance(reply, Raw) else Raw(200, json.dumps(reply).encode())
            with contextlib.suppress(ConnectionError):  # The client may have given up.
                self.send_response(raw.status)
                for header in (("Content-Length", raw.length or len(raw.content)), *raw.headers):
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(raw.content)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
