"""Which weight of the converted checkpoint goes with each of the original's."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tenspan.testing.conversion import llama_cpp
from tenspan.testing.conversion.checkpoints import HuggingFace
from tenspan.testing.conversion.ggufs import Gguf
from tenspan.testing.conversion.llama_cpp import Arrangement
from tenspan.testing.conversion.stored import Checkpoint, Weight

# Older checkpoints hold these buffers, which every loader computes for itself.
_NOT_WEIGHTS = re.compile(r"(inv_freq|\.(attn|attention)\.bias|masked_bias|position_ids)\Z")
_EMBEDDING = re.compile(
    r"(\A|\.)(embed_tokens|wte|embed_in|word_embeddings|shared|token_embd)\.weight\Z"
)
_HEAD = re.compile(
    r"(\A|\.)(lm_head|embed_out|(predictions|lm_head)\.decoder|vocab_projector|proj_out)\.weight\Z"
    r"|\Aoutput\.weight\Z"
)
_USUAL_HEAD = "lm_head.weight"
_LAYER = re.compile(r"(?:\A|\.)([0-9]{1,4})\.")


@dataclass(frozen=True)
class Pair:
    """`name` is what the report calls it. That is `source`, unless it is a tied head."""

    name: str
    source: str
    converted_name: str
    read: Callable[[], Weight]
    arranged: Arrangement | None = None
    mistakes: Mapping[str, Arrangement] = field(default_factory=dict)
    is_tied: bool = False  # If so, the converted checkpoint has no head, and this is its embedding.

    @property
    def has_vocabulary(self) -> bool:
        return bool(_EMBEDDING.search(self.name) or _HEAD.search(self.name))


@dataclass
class Pairing:
    pairs: list[Pair] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    extra: list[str] = field(default_factory=list)
    unnamed: list[str] = field(default_factory=list)  # The converter's names for these are unknown.
    ignored: list[str] = field(default_factory=list)
    is_known: bool = True  # Otherwise the converter may have rearranged weights in unknown ways.


def paired(original: Checkpoint, converted: Checkpoint) -> Pairing:
    if isinstance(original, Gguf) and not isinstance(converted, Gguf):
        raise ValueError(f"{original.label} is a GGUF file and {converted.label} is not; swap them")
    found = Pairing()
    names: list[str] = []
    for name in original.names:
        (found.ignored if _NOT_WEIGHTS.search(name) else names).append(name)
    if isinstance(original, HuggingFace) and isinstance(converted, Gguf):
        _pair_with_gguf(found, original, converted, names)
    else:
        _pair_by_name(found, converted, names)
    taken = {pair.converted_name for pair in found.pairs}
    for name in converted.names:
        if name not in taken and not _NOT_WEIGHTS.search(name):
            (found.ignored if llama_cpp.DERIVED.fullmatch(name) else found.extra).append(name)
    _pair_tied(found, original, converted)
    return found


def _pair_by_name(found: Pairing, converted: Checkpoint, names: list[str]) -> None:
    """A checkpoint may name its weights with or without the base model's prefix."""
    without_prefix = {name.partition(".")[2]: name for name in converted.names}
    for name in names:
        forms = name, without_prefix.get(name), name.partition(".")[2]
        theirs = next((form for form in forms if form in converted.names), None)
        if theirs is None:
            found.missing.append(name)
        else:
            found.pairs.append(Pair(name, name, theirs, functools.partial(converted.read, theirs)))


def _pair_with_gguf(found: Pairing, original: HuggingFace, file: Gguf, names: list[str]) -> None:
    layers = max((int(layer[1]) for name in names if (layer := _LAYER.search(name))), default=0)
    converter = llama_cpp.Converter(file, original.config, layers + 1)
    found.is_known = file.architecture in llama_cpp.KNOWN
    for name in names:
        target = converter.target(name)
        if target is not None and target.name in file.names:
            read = functools.partial(file.read, target.name, target.expert)
            found.pairs.append(
                Pair(name, name, target.name, read, target.arranged, target.mistakes)
            )
        elif llama_cpp.LEFT_OUT.search(name) or not original.is_float(name):
            found.ignored.append(name)
        else:
            (found.unnamed if target is None else found.missing).append(name)


def _pair_tied(found: Pairing, original: Checkpoint, converted: Checkpoint) -> None:
    """A checkpoint may hold a weight once, which the other holds under each of its names."""
    were_tied, are_tied = (
        getattr(each, "config", {}).get("tie_word_embeddings") is not False
        for each in (original, converted)
    )
    for name in [*found.missing]:
        if (tied := _tied_to(name, found.pairs)) and (are_tied or not _HEAD.search(name)):
            found.missing.remove(name)
            found.pairs.append(Pair(name, name, tied.converted_name, tied.read, is_tied=True))
    for name in [*found.extra]:
        if tied := _tied_to(name, found.pairs):
            found.extra.remove(name)
            is_renamed = name == llama_cpp.HEAD and tied.name != llama_cpp.EMBEDDING
            read = functools.partial(converted.read, name)
            found.pairs.append(Pair(_USUAL_HEAD if is_renamed else name, tied.source, name, read))
    has_head = any(map(_HEAD.search, [*original.names, *converted.names]))
    if getattr(original, "config", None) and were_tied and not (are_tied or has_head):
        found.missing.append(_USUAL_HEAD)  # Its config no longer says to use the embedding.


def _tied_to(name: str, pairs: list[Pair]) -> Pair | None:
    if _HEAD.search(name) or _EMBEDDING.search(name):
        return next((pair for pair in pairs if _EMBEDDING.search(pair.name)), None)
    own = name.replace(".decoder.bias", ".bias")  # BERT's head has its bias under two names.
    return next((pair for pair in pairs if pair.name == own != name), None)
