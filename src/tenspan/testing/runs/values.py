"""What a run is made of: request ids, tokens and arrays, as users and files supply them."""

import numbers
import sys
from typing import Any, TypeAlias, cast

from tenspan._core.handle import Handle
from tenspan.interop.intake import operand
from tenspan.interop.values import on_host
from tenspan.io.opened import quoted
from tenspan.testing.arguments import as_integer

RequestId: TypeAlias = int | str
Key: TypeAlias = tuple[RequestId, int]  # a request and a beam

# The keyword arguments of `Run`, which `blank` copies and `save` stores.
SETTINGS = (
    "max_new_tokens",
    "end_id",
    "ignore_eos",
    "pad_id",
    "temperature",
    "top_k",
    "top_p",
    "length_penalty",
)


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


def as_end_ids(given: Any) -> tuple[int, ...]:
    """No end token, one, or several, in their order and without repeats."""
    ids = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(ids, set | frozenset):
        ids = sorted(ids)
    elif not isinstance(ids, list | tuple):
        ids = [] if ids is None else [ids]
    return tuple(dict.fromkeys(as_integer("end_id", token) for token in ids))


def is_length_penalty(value: object) -> bool:
    """Whether it is a finite number. A negative one favours short beams."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and abs(cast("float", value)) <= sys.float_info.max


def describe(request: RequestId, beam: int | None = None) -> str:
    return f"request {quoted(request)}" + ("" if beam is None else f", beam {beam}")
