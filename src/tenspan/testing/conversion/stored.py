"""What every kind of checkpoint offers: its weights' names, and each one's values on request."""

import abc
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from tenspan.interop.intake import asarray
from tenspan.testing.conversion.rounding import Rounding


@dataclass(frozen=True)
class Weight:
    """`misreadings` give the values that it would have had but for some mistake, by its hint."""

    values: np.ndarray
    rounding: Rounding
    misreadings: Mapping[str, Callable[[], np.ndarray]] = field(default_factory=dict)


class BrokenWeightError(Exception):
    """The weight's tensors do not make a whole one. That is a finding, and not bad input."""


class Checkpoint(abc.ABC):
    label: str
    names: Collection[str]  # Scales and the like are part of their weight, and have no name here.

    @abc.abstractmethod
    def read(self, name: str) -> Weight:
        """Its values are float32."""


def as_float32(t: object) -> np.ndarray:
    return np.asarray(asarray(t, "float32", device="cpu"))
