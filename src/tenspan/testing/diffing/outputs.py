"""Finding the tensors in what a module returned, and naming them."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tenspan.interop.with_torch import is_torch_tensor
from tenspan.testing.diffing.inputs import is_cache
from tenspan.testing.diffing.names import MODEL_OUTPUT

_DEEPEST_FIELD = 2  # A result may refer to anything, even to itself.


def named_outputs(name: str, output: object) -> list[tuple[str, Any]]:
    """The tensors that a module returned. One has its name, and the others add their places."""
    found = list(tensors_in(output))
    # A model that is given labels returns its loss before its logits.
    main = next((place for place, t in found if t.ndim), found[0][0] if found else "")
    if name == MODEL_OUTPUT:  # No later module would show a fault in what is left out here.
        others = list(_other_values(output, in_objects=not found))
        main, found = main if found or not others else others[0][0], found + others
    return [(name if place == main else name + place, t) for place, t in found]


def _other_values(
    output: object, place: str = "", *, in_objects: bool
) -> Iterator[tuple[str, Any]]:
    """NumPy's arrays, and `in_objects` also lists of numbers and the fields of other classes."""
    torch, parts = sys.modules["torch"], _parts_of(output)
    if isinstance(output, np.ndarray | np.generic):
        if output.dtype.kind in "biufc" and (output.ndim or not place):
            yield place, torch.tensor(np.array(output, order="C"))
    elif not in_objects or is_cache(output) or isinstance(output, torch.nn.Module):
        pass
    elif is_torch_tensor(output):
        yield place, output
    elif _shape_of_numbers(output) is not None:
        # A lone number beside other results may be a time or a count.
        yield from _other_values(np.array(output), place, in_objects=False)
        return
    elif not parts and place.count(":") < _DEEPEST_FIELD:
        fields = getattr(output, "__dict__", {}).items()
        parts = [(key, part) for key, part in fields if not key.startswith("_")]
    for key, part in parts:
        yield from _other_values(part, f"{place}:{key}", in_objects=in_objects)


def _shape_of_numbers(value: object) -> tuple[int, ...] | None:
    """It is None unless `value` is a number, or lists of them that would make one array."""
    if not isinstance(value, tuple | list):
        return () if isinstance(value, int | float) else None
    shapes = set(map(_shape_of_numbers, value))
    inner = shapes.pop() if len(shapes) == 1 else None
    return None if inner is None else (len(value), *inner)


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
