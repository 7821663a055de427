"""trtllm-serve: OpenAI's completions, with generated ids, but with its candidates as text."""

from tenspan.testing.servers.client import Body
from tenspan.testing.servers.messages import Request
from tenspan.testing.servers.openai import Dialect


def _settings(request: Request) -> Body:
    # It refuses any field that it does not know, and its completions have no cache salt.
    return {
        "top_k": request.top_k or 0,
        "min_p": 0,
        "repetition_penalty": 1,
        "ignore_eos": request.ignore_end,
        "detokenize": False,
        "include_stop_str_in_output": True,  # or the end token is left out of the ids
    }


TRTLLM_SERVE = Dialect("trtllm-serve", "tensorrt_llm", _settings, {})
