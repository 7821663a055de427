"""What a run is made of: request ids, tokens and arrays, as users and files supply them."""

import numbers
from typing import Any, TypeAlias

from tenspan._core.handle import Handle
from tenspan.interop.intake import operand
from tenspan.interop.values import on_host
from tenspan.io.opened import quoted

RequestId: TypeAlias = int | str
Key: TypeAlias = tuple[RequestId, int]  # a request and a beam

SETTINGS = ("max_new_tokens", "end_id", "pad_id", "temperature", "top_k", "top_p")


def as_request(request: object) -> RequestId:
    if isinstance(request, str):
        return request
    if isinstance(request, numbers.Integral) and not isinstance(request, bool):
        return int(request)
    raise TypeError(f"a request id is an int or a str, not {quoted(request)}")


def as_numbers(name: str, given: object) -> Handle:
    """A handle to read one argument through. An error says which argument it was."""
    try:
        return operand(given)
    except (TypeError, ValueError) as error:
        error.args = (f"{name} must be an array or a list of numbers: {error}",)
        raise


def as_tokens(tokens: Any, name: str = "tokens") -> list[int]:
    """A new list from one id, or from a sequence or array of them."""
    if isinstance(tokens, list | tuple) and all(type(token) is int for token in tokens):
        return list(tokens)
    if isinstance(tokens, str | bytes):
        raise TypeError(f"{name} must be token ids, not text: pass it through a tokenizer first")
    ids = on_host(as_numbers(name, tokens))
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integer token ids, not {ids.dtype}")
    if ids.size and ids.ndim and ids.size != ids.shape[-1]:
        raise ValueError(f"{name} must be one sequence of ids, not an array of shape {ids.shape}")
    return list(ids.ravel().tolist())


def describe(request: RequestId, beam: int | None = None) -> str:
    return f"request {quoted(request)}" + ("" if beam is None else f", beam {beam}")
