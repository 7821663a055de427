"""vLLM: OpenAI's completions, with fields of its own that ask for token ids."""

from tenspan.testing.servers.client import Body, cache_salt
from tenspan.testing.servers.messages import Request
from tenspan.testing.servers.openai import Dialect


def _settings(request: Request) -> Body:
    # The model's generation_config.json fills in whatever is left out.
    return {
        "top_k": request.top_k or -1,  # older releases refuse 0
        "min_p": 0,
        "repetition_penalty": 1,
        "ignore_eos": request.ignore_end,
        "skip_special_tokens": False,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    } | cache_salt(request)


VLLM = Dialect("vLLM", "vllm", _settings, {"return_token_ids": True})
