"""When a replay proves nothing: the dump is of another run, or ends too early."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tenspan.testing.diffing.findings import TensorDiff
from tenspan.testing.diffing.names import first_output, first_use, listed
from tenspan.testing.replaying.passes import Passes
from tenspan.testing.replaying.reference import Reference

UNRELATED = 0.3  # Rows with a lower cosine, once their common part is gone, are of other tokens.
MOST = 0.8
# A tensor is near the output if the model multiplies by no more matrices after it than this,
# and they are no more than this share of them all.
MAX_LATER_PRODUCTS, MAX_LATER_SHARE = 2, 0.25


class Doubt(NamedTuple):
    reason: str
    remedy: str


NOTHING_MATCHES = Doubt(
    "nothing in the dump matches the model's outputs, so it is of another model or another input",
    "pass the weights and the input that the port ran, or join the names with --map",
)
_OTHER_SHAPES = Doubt(
    "most of the dump's shapes are not the model's, so it is of another model or another input",
    "pass the weights and the input that the port ran",
)
_MORE_TOKENS = Doubt(
    "the dump has more rows than the input has tokens, and they are not padding, so it is of "
    "another input",
    "pass the tokens that the port ran, with any that it adds at the start",
)
_OTHER_WEIGHTS = Doubt(
    "from the first on, nearly every layer with weights differs, so the dump is of another model",
    "pass the checkpoint that the port ran. If it is quantised, state its --precision, and check "
    "the conversion with tenspan weights",
)


def of_another_run(
    tensors: Mapping[str, TensorDiff], passes: Passes, reference: Reference, is_own_input: bool
) -> Doubt | None:
    """With `is_own_input`, the dump itself said what the input was."""
    if not tensors:
        return NOTHING_MATCHES
    first = next(iter(tensors.values()))
    if _has_more_tokens(list(tensors.values())):
        return _MORE_TOKENS
    if first.ok:
        return None
    misfits = [name for name, plan in passes.plans.items() if not plan.fits]
    if len(misfits) > max(len(tensors) / 2, 1):
        return _OTHER_SHAPES
    weighted = [t for name, t in tensors.items() if _has_own_weights(reference, name)]
    if len(weighted) > 2 and sum(not t.ok for t in weighted) >= MOST * len(weighted):
        return _OTHER_WEIGHTS
    if first.name in misfits or not (rows := _unrelated_rows(*passes.pair(first.name))):
        return None
    if _holds_embedding(*passes.pair(first.name), passes.embedding, rows):
        return None
    later = [*tensors.values()][1:]
    if later and sum(not t.ok for t in later) >= MOST * len(later):
        return Doubt(
            "the dump is unrelated to the model from its first tensor on, so it is of another "
            "model or another input",
            _OTHER_SHAPES.remedy,
        )
    if is_own_input:
        return None
    return Doubt(
        f"the dump is of another input: its first tensor, {first.name}, is unrelated to the "
        f"model's in {'row' if len(rows) == 1 else 'rows'} {listed([*map(str, rows)])}",
        "pass the tokens that the port ran, with any that it adds at the start. If those are the "
        "right ones, the fault is in that tensor",
    )


def _has_more_tokens(tensors: list[TensorDiff]) -> bool:
    """Rows of padding change nothing, but a token such as BOS changes every layer."""
    bad = [n for n, tensor in enumerate(tensors) if not tensor.ok]
    if not bad or bad[-1] - bad[0] < len(tensors) / 2:
        return False
    theirs, ours = tensors[bad[0]].actual_shape or (), tensors[bad[0]].expected_shape or ()
    return theirs[-1:] == ours[-1:] and math.prod(theirs) > math.prod(ours)


def _has_own_weights(reference: Reference, name: str) -> bool:
    module = reference.parts.get(first_use(first_output(name)))
    return module is not None and any(t.ndim > 1 for t in module.parameters(recurse=False))


def _unrelated_rows(actual: Any, expected: Any) -> list[int]:
    """Another token's row is about as large as the right one, which a zeroed row is not."""
    if actual.ndim < 2 or not actual.is_floating_point():
        return []
    theirs, ours = _rows(actual), _rows(expected)
    sizes = theirs.norm(dim=1) / ours.norm(dim=1)
    theirs, ours = _centred(theirs), _centred(ours)
    is_off = (theirs - ours).norm(dim=1) > ours.norm(dim=1) / 2
    is_unrelated = is_off & (torch.cosine_similarity(theirs, ours) < UNRELATED)
    rows: list[int] = (is_unrelated & (sizes > 1 / 3) & (sizes < 3)).nonzero()[:, 0].tolist()
    return rows


def _holds_embedding(actual: Any, expected: Any, embedding: Any, rows: list[int]) -> bool:
    """However wrong a layer is, its residual keeps a trace of the tokens that it was given."""
    if embedding.shape != expected.shape:
        return False
    theirs, ours, given = (_centred(_rows(t))[rows] for t in (actual, expected, embedding))
    found, usual = (torch.cosine_similarity(t, given).mean() for t in (theirs, ours))
    return bool(found > max(usual / 2, 1 / given.numel() ** 0.5))


def _rows(t: Any) -> Any:
    return t.float().reshape(-1, t.shape[-1])


def _centred(rows: Any) -> Any:
    return rows - rows.median(0).values if len(rows) > 2 else rows


def ends_early(tensors: Mapping[str, TensorDiff], passes: Passes, tail: list[str]) -> Doubt | None:
    """`tail` has the dump's unmatched tensors that no matched one follows."""
    judged = [name for name, tensor in tensors.items() if tensor.count]
    if not judged:
        return Doubt("every tensor that matches is empty", "dump the outputs of the layers")
    later = passes.products - passes.plans[judged[-1]].products
    if later and tail:
        return Doubt(
            f"the dump ends with {listed(tail)}, which matches none of the model's outputs",
            "check its shape and values, pair it with --map, or leave it out with --exclude",
        )
    if later <= min(MAX_LATER_PRODUCTS, MAX_LATER_SHARE * passes.products):
        return None
    return Doubt(
        f"nothing near the model's output was judged: the last tensor is {judged[-1]}",
        "include the port's logits or its last hidden state",
    )
