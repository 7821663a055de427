"""Which faults apply to which models, and which probes may rightly be named for each."""

from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.verdicts.serving import faults
from benchmarks.verdicts.serving.engine import Eager, Engine
from benchmarks.verdicts.serving.models import Model
from tenspan import testing

_SHORT = ("prose", "copy")


class Case(NamedTuple):
    """A correct engine has no `probes`."""

    engine: type[Engine]
    probes: tuple[str, ...] = ()
    applies_to: Callable[[Any], bool] = lambda config: True

    def audit(self, model: Model, **options: Any) -> testing.Audit:
        options = {"precision": "bf16", "tokenizer": model.tokenizer, "quick": True} | options
        return testing.audit(model.engine(self.engine), model.reference, **options)


def _has_window(config: Any) -> bool:
    return bool(getattr(config, "sliding_window", None))


CORRECT = [Case(Engine), Case(Eager)]
FAULTY = [
    Case(faults.IgnoredWindow, ("length",), _has_window),
    Case(faults.MisplacedWindow, ("length",), lambda config: config.model_type != "mistral"),
    Case(faults.UnusedRopeFactors, ("length",), lambda config: "factor" in config.rope_parameters),
    Case(faults.LostCacheScales, ("length",)),
    Case(faults.LostChunkState, ("length",)),
    Case(faults.DoubledChunkState, ("length",)),
    Case(faults.WrongMerge, ("cache",)),
    Case(faults.OverreadPage, _SHORT),
    Case(faults.DroppedPaddingMask, ("batch",)),
    Case(faults.DoubledStartToken, ("template",)),
    Case(faults.RemovedStartToken, ("template",)),
    Case(faults.BiasedNoise, ("sampling",)),
    Case(faults.IgnoredTopP, ("sampling",)),
    Case(faults.SharedSeed, ("sampling",)),
    Case(faults.MissingSoftCap, _SHORT, lambda config: config.model_type == "gemma2"),
    Case(faults.IgnoredEnd, ("stop",)),
]
