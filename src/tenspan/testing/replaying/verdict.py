"""From a model and a dump to a `Diff`, with a second look at what a correct port may have done."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from tenspan.testing.diffing import notes
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.findings import TensorDiff
from tenspan.testing.diffing.limits import percent
from tenspan.testing.diffing.names import Renaming, Selection, first_output, listed
from tenspan.testing.diffing.result import Diff
from tenspan.testing.precisions import PRECISIONS, Precision
from tenspan.testing.replaying import doubts, noise, stated
from tenspan.testing.replaying.families import has_number
from tenspan.testing.replaying.matching import match
from tenspan.testing.replaying.passes import STAGES, Passes
from tenspan.testing.replaying.reference import Reference
from tenspan.testing.replaying.sources import Pairs
from tenspan.testing.replaying.spool import Spool

Progress = Callable[[int, int, str], object]

WIDESPREAD = 0.2  # If this share of the tensors fail, the cause may lie in no one layer.
WIDE_LIMIT = 0.25  # The report says where a limit is wider than this.
HALF_PRECISION_ERROR = 0.02  # 16 bits seldom leave a layer further off than this.


class Options(NamedTuple):
    precision: Precision | None
    slack: float
    renaming: Renaming
    selection: Selection
    progress: Progress | None


def replayed(reference: Reference, dump: Dump, options: Options, is_own_input: bool) -> Diff:
    pairs = match(reference, dump, options.renaming, options.selection)
    paired = [name for source in pairs.values() for name in source.names]
    if options.precision is None:
        shown = stated.stored_in(dump, dump.names), stated.widened_from(dump, paired)
        precision = stated.coarsest(shown)
    else:
        precision = stated.coarsest([options.precision, stated.stored_in(dump, paired)])
    attempt = functools.partial(_attempt, reference, dump, pairs, options, is_own_input)
    found = attempt(precision, options.progress)
    if not found.bad:
        return found
    if _may_be_frequencies(reference, precision, found):
        reference.round_frequencies(getattr(torch, precision.dtype))
        if len((again := attempt(precision)).bad) < len(found.bad):
            remark = (
                f"the port rounds its rotary frequencies to {precision.dtype}, as model.to(dtype) "
                "does, which shifts far positions; it was judged against a model that does so too"
            )
            return replace(again, notes=(*again.notes, remark))
    if not _is_widespread(found) or options.precision is not None:
        return found
    if precision.name == "fp32" and _may_be_half(found):
        for half in (PRECISIONS["fp16"], PRECISIONS["bf16"]):
            if not _is_widespread(again := attempt(half)):
                return _with_half_precision(again, half)
    remark = (
        f"many tensors fail: if the port computes more coarsely than in {precision.description}, "
        "or is quantised, state its --precision"
    )
    return replace(found, notes=(*found.notes, remark))


def _is_widespread(found: Diff) -> bool:
    return len(found.bad) >= max(WIDESPREAD * len(found.tensors), 3)


def _may_be_frequencies(reference: Reference, precision: Precision, found: Diff) -> bool:
    """Rounded frequencies show in the rotary module's output, or else in many layers."""
    if not reference.frequencies or precision.name == "fp32":
        return False
    rotary = {name for name, part in reference.parts.items() if part in reference.frequencies}
    dumped = [t for t in found.tensors if t.name in rotary]
    return not all(dumped) if dumped else len(found.bad) > 1


def _may_be_half(found: Diff) -> bool:
    errors = sorted(found.tensor(name).rel_l2 or 0.0 for name in found.bad)
    is_renamed = any(tensor.actual_name != tensor.name for tensor in found.tensors)
    return is_renamed and errors[len(errors) // 2] < HALF_PRECISION_ERROR


def _with_half_precision(found: Diff, half: Precision) -> Diff:
    """Engines such as llama.cpp dump float32, but keep their KV cache in float16."""
    doubt = f"the dump is float32, but the errors of most of its layers are those of {half.dtype}"
    if found.verdict != "pass":
        return replace(found, notes=(*found.notes, f"{doubt}, so it was judged as that"))
    remedy = (
        f"if the port multiplies in {half.dtype}, or keeps its KV cache in it, pass "
        f"--precision {half.name}"
    )
    return replace(found, doubt=doubt, remedy=remedy)


def _attempt(
    reference: Reference,
    dump: Dump,
    pairs: Pairs,
    options: Options,
    is_own_input: bool,
    precision: Precision,
    progress: Progress | None = None,
) -> Diff:
    with Spool() as spool:
        passes = Passes(reference, dump, pairs, spool)
        steps = _steps([*passes.plans], progress)
        tensors = passes.judged(precision, options.slack, lambda: next(steps, None))
        for _ in steps:
            pass
        doubt = doubts.of_another_run(tensors, passes, reference, is_own_input)
    sources = [part.source for plan in passes.plans.values() for part in plan.parts]
    used = {name for source in sources for name in source.names}
    unmatched = [n for n in dump.names if n not in used and options.selection.holds([n])]
    if doubt is not None:
        tensors = {n: t if t.ok else replace(t, is_doubtful=True) for n, t in tensors.items()}
    elif not any(tensor.verdict == "fail" for tensor in tensors.values()):
        doubt = doubts.ends_early(tensors, passes, _tail(dump, used, unmatched)) or _too_noisy(
            tensors
        )
    return Diff(
        reference.label,
        dump.label,
        noise.describe(precision.description, options.slack),
        tuple(tensors.values()),
        (
            *_about_wide_limits(tensors, precision),
            *notes.about_unread_files(dump),
            *notes.about_residuals([source.label for source in sources if source.residual]),
        ),
        doubt and doubt.reason,
        doubt and doubt.remedy,
        unmatched=tuple(unmatched),
    )


def _tail(dump: Dump, used: set[str], unmatched: list[str]) -> list[str]:
    """Without an order, it is what belongs to no layer."""
    after = {*itertools.takewhile(lambda name: name not in used, reversed([*dump.names]))}
    is_late = (lambda name: not has_number(name)) if dump.lost_its_order() else after.__contains__
    alone = (name for name in unmatched if is_late(name) and first_output(name) not in used)
    return [name for name in alone if dump.describe(name)[1]._category == "float"]


def _about_wide_limits(tensors: Mapping[str, TensorDiff], precision: Precision) -> Iterator[str]:
    limits = {name: t.limits.rel_l2 for name, t in tensors.items() if t.ok and t.limits}
    if wide := [name for name, limit in limits.items() if limit > WIDE_LIMIT]:
        yield (
            f"{precision.description} rounds so coarsely in {listed(wide)} that an error of up to "
            f"{percent(max(limits.values()))} would pass; more tensors in the dump, or a finer "
            "precision in the port, would narrow that"
        )


def _too_noisy(tensors: Mapping[str, TensorDiff]) -> doubts.Doubt | None:
    doubtful = next((tensor for tensor in tensors.values() if not tensor.ok), None)
    if doubtful is None:
        return None
    return doubts.Doubt(
        f"rounding could explain the error in {doubtful.name}, and so could a fault",
        "dump more tensors just before it, or run the port in a finer precision",
    )


def _steps(names: list[str], progress: Progress | None) -> Iterator[None]:
    """Each tensor is seen several times, and reported once, so that a bar moves evenly."""
    for done, name in enumerate(names):
        if progress is not None:
            progress(done, len(names), name)
        yield from [None] * STAGES
