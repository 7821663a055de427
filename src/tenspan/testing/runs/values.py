"""Checking the request ids, tokens, arrays and settings that users and files supply."""

import functools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from tenspan._core.handle import Handle
from tenspan.interop.intake import operand
from tenspan.interop.values import on_host
from tenspan.interop.with_torch import is_torch_tensor
from tenspan.io.opened import quoted
from tenspan.testing.arguments import as_integer, as_optional_integer, as_real

RequestId: TypeAlias = int | str
Key: TypeAlias = tuple[RequestId, int]  # a request and a beam


def as_request(request: object) -> RequestId:
    if isinstance(request, str):
        return request
    if isinstance(request, numbers.Integral) and not isinstance(request, bool):
        return int(request)
    raise TypeError(f"a request id is an int or a str, not {quoted(request)}")


def as_requests(given: object, count: int) -> list[RequestId]:
    """The `request_ids` of a stored run that has `count` prompts."""
    if not isinstance(given, list) or len(given) != count:
        raise ValueError(f"request_ids must be a list of {count}, one for each prompt")
    requests = [as_request(request) for request in given]
    if len(set(requests)) != count:
        raise ValueError("request_ids names a request twice")
    return requests


def as_numbers(name: str, given: object) -> Handle:
    """A handle to read one argument through. An error says which argument it was."""
    try:
        if isinstance(given, list | tuple) and any(map(is_torch_tensor, given)):
            # NumPy cannot read torch's bfloat16 by itself.
            given = [operand(each) if is_torch_tensor(each) else each for each in given]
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
    elif not isinstance(ids, Iterable) or isinstance(ids, str | bytes | Mapping):
        ids = [] if ids is None else [ids]
    return tuple(dict.fromkeys(as_integer("end_id", token) for token in ids))


def is_finite_number(value: Any) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    try:
        return is_number and math.isfinite(value)
    except OverflowError:
        return False


def as_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be true or false, not {quoted(value)}")
    return bool(value)


def _as_length_penalty(name: str, value: Any) -> float | None:
    if value is not None and not is_finite_number(value):
        raise ValueError(f"{name} must be a finite number, not {quoted(value)}")
    return None if value is None else float(value)


def _as_top_k(name: str, value: object) -> int:
    if value is None or as_integer(name, value) < 0:
        raise ValueError(f"{name} must be at least 0, not {value}: pass 0 for no cut")
    return as_integer(name, value)


# The keyword arguments of `Run`, each with its check. `blank` copies them and `save` stores them.
SETTINGS: dict[str, Callable[[str, Any], Any]] = {
    "max_new_tokens": functools.partial(as_optional_integer, least=0),
    "end_id": lambda _, value: as_end_ids(value),
    "ignore_eos": as_flag,
    "pad_id": as_optional_integer,
    "temperature": as_real,
    "top_k": _as_top_k,
    "top_p": functools.partial(as_real, most=1),
    "length_penalty": _as_length_penalty,
}


def checked_settings(settings: Mapping[str, object]) -> dict[str, Any]:
    return {name: SETTINGS[name](name, value) for name, value in settings.items()}


def describe(request: RequestId, beam: int | None = None) -> str:
    return f"request {quoted(request)}" + ("" if beam is None else f", beam {beam}")
