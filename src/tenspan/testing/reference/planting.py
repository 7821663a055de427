"""Planting each canary's fault in the reference, for the length of one pass.

This module imports torch, so import it only where a model runs.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tenspan.testing.canaries import ATTENTION_SCALE, EPSILON, LAYER_SCALE, ROPE_BASE
from tenspan.testing.precisions import INT4_BLOCKS, Precision
from tenspan.testing.reference.batches import batch_logits
from tenspan.testing.reference.model import Reference
from tenspan.testing.reference.positions import is_frequency
from tenspan.testing.reference.twins import Twin, is_attention

UNROUNDED = Precision("reference", "float32", "float32")

_FOUR_BITS = UNROUNDED._replace(weights=INT4_BLOCKS)
_MAX_WINDOW = 32
_EPSILONS = ("eps", "epsilon", "variance_epsilon")

Sequences = list[tuple[list[int], list[int]]]


def canary_passes(
    reference: Reference, sequences: Sequences, names: Collection[str]
) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Each of these canaries that the model can have, with a call of `batch_logits` under it.

    Any other needs the 4-bit weights to have run first, which shows what the model is made of.
    """
    for name, arithmetic, options in _faults(reference, sequences) if names else ():
        if name in names:
            yield name, functools.partial(batch_logits, reference, sequences, arithmetic, **options)


def _faults(
    reference: Reference, sequences: Sequences
) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    model = reference.module
    plain = functools.partial(Twin, model, UNROUNDED, fused=True)

    yield "weights", (coarse := Twin(model, _FOUR_BITS, fused=True)), {}
    if coarse.routings:  # A fault shows least in the last layer.
        yield "experts", plain(swapped=coarse.routings), {}
    yield "positions", plain(), {"skips_position": True}

    # The canary's window must be shorter than the model's own, or it would change nothing.
    most = max(int(min(_MAX_WINDOW, reference.lengths.sliding_window / 2)), 1)
    for name, hides in (("slot", _lost_slot), ("window", functools.partial(_lost_window, most))):
        if reference.has_encoder:
            yield name, plain(), {"hidden_prompt": _ENCODER_FAULTS[name]}
        elif coarse.attended:
            yield name, plain(hidden=_hidden_keys(hides, sequences, reference.device)), {}
    if coarse.attended:
        yield "attention", _together(plain(), _SharperAttention()), {}

    for name, parts, fault in (
        ("layer", _middle_layer(model), _scaled_updates),
        ("epsilon", _epsilons(model), functools.partial(_changed, lambda eps: eps + EPSILON)),
        ("rope", _frequencies(model), lambda _: scaled_rope_base(model, ROPE_BASE)),
    ):
        if parts:
            yield name, _together(plain(), fault(parts)), {}


@contextlib.contextmanager
def _together(twin: Twin, fault: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
    with twin, fault:
        yield


def _lost_slot(prompt: Any, query: Any, key: Any) -> Any:
    """Decode steps cannot read one slot in the middle of the prompt."""
    return (key == prompt // 2) & (query >= prompt)


def _lost_window(most: int, prompt: Any, query: Any, key: Any) -> Any:
    """Each token attends only to the last few, as under a sliding window that is far too short."""
    return key <= query - (prompt // 2).clamp(1, most)


# An encoder-decoder keeps its prompt in the cache of the cross-attention. These give the part lost.
_ENCODER_FAULTS: dict[str, Callable[[int], slice]] = {
    "slot": lambda length: slice(length // 2, min(length // 2 + 1, length - 1)),
    "window": lambda length: slice(length // 2),
}


def _hidden_keys(hides: Any, sequences: Sequences, device: Any) -> Callable[[int, int], Any]:
    lengths = [len(prompt) for prompt, _ in sequences]
    prompts = torch.tensor(lengths, device=device)[:, None, None, None]

    def hidden(queries: int, keys: int) -> Any:
        query, key = (torch.arange(count, device=device) for count in (queries, keys))
        return hides(prompts, query[:, None], key)

    return hidden


class _SharperAttention(TorchFunctionMode):  # type: ignore[misc]
    """Scales the queries of fused attention, and the scores of attention that is spelt out."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if is_attention(getattr(func, "__name__", ""), args):
            least = torch.finfo(args[0].dtype).min  # A mask must stay finite.
            args = ((args[0] * ATTENTION_SCALE).clamp_min(least), *args[1:])
        return func(*args, **kwargs or {})


def _middle_layer(model: Any) -> list[Any]:
    """The decoder's layers are the list that holds most of its weights."""
    decoder = model.get_decoder() if model.config.is_encoder_decoder else model
    lists = [each for each in decoder.modules() if isinstance(each, torch.nn.ModuleList)]
    layers: Any = max(lists, key=lambda each: sum(p.numel() for p in each.parameters()), default=[])
    return list(layers)[len(layers) // 2 :][:1]


@contextlib.contextmanager
def _scaled_updates(layers: list[Any]) -> Iterator[None]:
    """Each layer adds a little more to the hidden states than it should."""

    def scaled(_: Any, args: Any, kwargs: Any, output: Any) -> Any:
        is_tuple = isinstance(output, tuple | list)
        before, after = [*args, *kwargs.values()][0], output[0] if is_tuple else output
        if getattr(before, "shape", None) == after.shape:
            after = after + (LAYER_SCALE - 1) * (after - before.to(after.device))
        return (after, *output[1:]) if is_tuple else after

    with contextlib.ExitStack() as undo:
        for layer in layers:
            undo.enter_context(layer.register_forward_hook(scaled, with_kwargs=True))
        yield


def _epsilons(model: Any) -> list[tuple[Any, str]]:
    places = ((module, name) for module in model.modules() for name in _EPSILONS)
    return [(module, name) for module, name in places if type(vars(module).get(name)) is float]


def _frequencies(model: Any) -> list[tuple[Any, str]]:
    held = ((m, name) for m in model.modules() for name, _ in m.named_buffers(recurse=False))
    return [(module, name) for module, name in held if is_frequency(name)]


def has_rope(model: Any) -> bool:
    return bool(_frequencies(model))


def scaled_rope_base(model: Any, factor: float) -> contextlib.AbstractContextManager[None]:
    def scaled(frequencies: Any) -> Any:
        """Frequency i of n is the base to the power of -i / n."""
        count = frequencies.shape[-1]
        return frequencies * factor ** (-torch.arange(count, device=frequencies.device) / count)

    return _changed(scaled, _frequencies(model))


@contextlib.contextmanager
def _changed(change: Callable[[Any], Any], places: list[tuple[Any, str]]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for module, name in places:
            undo.callback(setattr, module, name, value := getattr(module, name))
            setattr(module, name, change(value))
        yield
