"""Finding the tensors in what a module returned, and naming them."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from tenspan.interop.with_torch import is_torch_tensor
from tenspan.testing.diffing.inputs import is_cache
from tenspan.testing.diffing.names import MODEL_OUTPUT

_DEEPEST_OBJECT = 2  # A result may refer to anything, even to itself.


def named_outputs(name: str, output: object) -> list[tuple[str, Any]]:
    """The tensors that a module returned. One has its name, and the others add their places."""
    found = list(tensors_in(output))
    # A model that is given labels returns its loss before its logits.
    main = next((place for place, t in found if t.ndim), found[0][0] if found else "")
    if name == MODEL_OUTPUT:  # No later module would show a fault in what is left out here.
        others = [(place, _as_tensor(v)) for place, v in _other_values(output) if v is not None]
        main, found = main if found or not others else others[0][0], found + others
    return [(name if place == main else name + place, t) for place, t in found]


def unrecorded_outputs(output: object) -> list[str]:
    """The names of the numbers in a model's own output that `named_outputs` leaves out."""
    return [MODEL_OUTPUT + place for place, value in _other_values(output) if value is None]


def _other_values(output: object) -> Iterator[tuple[str, Any]]:
    """Its NumPy arrays, its lists of numbers, and what its objects hold, or None for one left out.

    A lone number among other results may be a time. An object beside a tensor may be a cache.
    """
    has_tensors = any(tensors_in(output))
    for place, value, is_in_object in _leaves(output, "", 0):
        if is_torch_tensor(value) and not is_in_object:
            continue
        is_lone = bool(place) and not is_torch_tensor(value) and not np.ndim(value)
        yield place, None if is_lone or (is_in_object and has_tensors) else value


def _leaves(value: Any, place: str, depth: int) -> Iterator[tuple[str, Any, int]]:
    """`depth` is the number of objects, other than containers, that `value` lies in."""
    is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    if is_array or is_torch_tensor(value) or _form_of_numbers(value):
        yield place, value, depth
        return
    parts = _columns_of(value) or _parts_of(value)
    if not parts and depth < _DEEPEST_OBJECT and not _is_state(value):
        fields = getattr(value, "__dict__", {}).items()
        parts, depth = [each for each in fields if not each[0].startswith("_")], depth + 1
    for key, part in parts:
        yield from _leaves(part, f"{place}:{key}", depth)


def _columns_of(value: object) -> list[tuple[object, object]]:
    """Of a list of like records that hold lone numbers, such as pairs of an id and its score."""
    rows = [dict(_parts_of(row)) for row in value] if isinstance(value, list) else []
    if not rows or any(row.keys() != rows[0].keys() for row in rows):
        return []
    has_numbers = any(isinstance(cell, Real) for cell in rows[0].values())
    return [(key, [row[key] for row in rows]) for key in rows[0] if has_numbers]


def _is_state(value: object) -> bool:
    is_module = isinstance(value, sys.modules["torch"].nn.Module)
    return is_module or is_cache(value) or type(value).__name__.endswith("Cache")


def _as_tensor(value: Any) -> Any:
    if is_torch_tensor(value):
        return value
    t = sys.modules["torch"].from_numpy(np.array(value, order="C"))
    # Python's floats do not remember the dtype that they were computed in.
    is_widened = t.is_floating_point() and not isinstance(value, np.ndarray)
    return t.float() if is_widened else t


def _form_of_numbers(value: object) -> tuple[object, ...] | None:
    """The shape and kind of a number, or of lists that make one array. Ids would swamp scores."""
    if not isinstance(value, tuple | list):
        return (isinstance(value, Integral),) if isinstance(value, Real) else None
    forms = set(map(_form_of_numbers, value))
    inner = forms.pop() if len(forms) == 1 else None
    return inner and (len(value), *inner)


def tensors_in(output: object, place: str = "") -> Iterator[tuple[str, Any]]:
    if is_torch_tensor(output):
        yield place, output
    for key, part in _parts_of(output):
        yield from tensors_in(part, f"{place}:{key}")


def _parts_of(output: object) -> list[tuple[object, object]]:
    if isinstance(output, Mapping):
        return list(output.items())
    if isinstance(output, tuple | list):
        return list(enumerate(output))
    fields = dataclasses.fields(output) if dataclasses.is_dataclass(output) else ()
    return [(field.name, getattr(output, field.name)) for field in fields]
