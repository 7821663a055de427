"""A diff in words, for the terminal and the page."""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from tenspan.testing.diffing.findings import Findings, TensorDiff, focus, relative_errors
from tenspan.testing.diffing.limits import LABELS, percent
from tenspan.testing.diffing.names import listed
from tenspan.testing.text import printable

SCREENFUL = 40  # A report with more lines repeats its first line at the end.
SHORT_TABLE = 12  # A table with no more rows than this is shown whole.
NEIGHBOURS = 2  # This many tensors are shown on each side of a faulty one.
MAX_FAULTS, MAX_PAIRS = 6, 16

Tone = Literal["pass", "fail", "first bad", "suspect", "doubtful", "muted", "plain"]

MARKS = {"pass": "ok", "fail": "FAIL", "inconclusive": "?"}
_NUMBER = re.compile(r"[0-9]+")


class Line(NamedTuple):
    text: str
    tone: Tone


def headline(diff: Findings) -> str:
    total, main = len(diff.tensors), focus(diff)
    if diff.ok:
        return f"PASS: all {total:,} tensors match" if total > 1 else "PASS: the tensor matches"
    if diff.verdict == "inconclusive":
        if main is not None:
            return f"INCONCLUSIVE: the suspect is {full_name(main)}"
        return f"INCONCLUSIVE: {diff.doubt or 'rounding may or may not explain the errors'}"
    if main is None:
        return "FAIL: nothing was compared"
    failed = len(diff.bad)
    count = f"{failed:,} of {total:,} {'fails' if failed == 1 else 'fail'}"
    which = "worst" if diff.is_ranked else "first bad"
    return f"FAIL: the {which} tensor is {full_name(main)}; {count}"


def summary(diff: Findings) -> Iterator[tuple[str, str]]:
    """What the headline leaves out of the verdict, as labels and values."""
    if len(bad := diff.bad) > 1:
        yield "also bad", listed(bad[1:], MAX_FAULTS - 1)
    if diff.verdict == "inconclusive":
        if diff.doubt and diff.suspect is not None:
            yield "because", diff.doubt
        if diff.remedy:
            yield "to settle it", diff.remedy


def pairs(diff: Findings) -> list[str]:
    """The names that were joined, with one entry for those that differ only in a layer's number."""
    groups = collections.defaultdict(list)
    for tensor in diff.tensors:
        if tensor.actual_name not in (None, tensor.name):
            pair = f"{tensor.actual_name} = {tensor.name}"
            groups[_NUMBER.sub("{n}", pair)].append(pair)
    return [each[0] + f", and {len(each) - 1} alike" * (len(each) > 1) for each in groups.values()]


def unmatched(diff: Findings) -> list[str]:
    groups = collections.defaultdict(list)
    for name in diff.unmatched:
        groups[_NUMBER.sub("{n}", name)].append(name)
    return [each[0] + f" (and {len(each) - 1} alike)" * (len(each) > 1) for each in groups.values()]


def full_name(tensor: TensorDiff) -> str:
    is_renamed = tensor.actual_name not in (None, tensor.name)
    return f"{tensor.name} ({tensor.actual_name})" if is_renamed else tensor.name


def details(tensor: TensorDiff) -> Iterator[tuple[str, str]]:
    """What there is to say of a bad tensor, as labels and values."""
    if tensor.problem:
        yield "problem", tensor.problem
    if tensor.hint:
        yield "looks like", tensor.hint
    if tensor.expected_shape is not None:
        yield "expected", f"{tensor.expected_dtype} {tensor.expected_shape}"
        yield "actual", f"{tensor.actual_dtype} {tensor.actual_shape}"
    if (errors := relative_errors(tensor)) and tensor.max_abs_index is not None:
        row = tensor.worst_row_index
        places = ("", f" at {row}" if row else "", f" at {tensor.worst_column_index}")
        for number, label in enumerate(LABELS.values()):
            limit = f", limit {percent(tensor.limits[number])}" if tensor.limits else ""
            place = places[number] if errors[number] else ""
            yield label, f"{percent(errors[number])}{place}{limit}"
        if tensor.noise_ratio is not None:
            yield (
                "noise ratio",
                f"{tensor.noise_ratio:,.1f} times the rel L2 that rounding explains",
            )
        yield "max abs error", f"{tensor.max_abs_error:.4g} at {tensor.max_abs_index}"
        yield "cosine", f"{tensor.cosine:.6f}"
    if tensor.first_mismatches:
        yield "first at", ", ".join(map(str, tensor.first_mismatches[:5]))


def cells(tensor: TensorDiff) -> list[str]:
    """The relative errors, with * on those over a limit, and the noise ratio or largest error."""
    if (errors := relative_errors(tensor)) is None or tensor.max_abs_index is None:
        return ["-"] * 4
    marked = ["*" * (name in tensor.exceeded) + percent(getattr(errors, name)) for name in LABELS]
    if tensor.noise_ratio is not None:
        return [*marked, f"{tensor.noise_ratio:{',.2f' if tensor.noise_ratio < 100 else ',.0f'}}"]
    return [*marked, f"{tensor.max_abs_error:.3g}"]


def columns(diff: Findings) -> list[str]:
    """The headings of `cells`."""
    has_noise = any(tensor.noise_ratio is not None for tensor in diff.tensors)
    return [*LABELS.values(), "noise ratio" if has_noise else "max abs"]


def remark(tensor: TensorDiff) -> str:
    """What the numbers on a tensor's line do not show."""
    if tensor.ok:
        return "" if tensor.count else "empty"
    if tensor.hint and tensor.noise_ratio is not None:
        return tensor.hint
    is_shown = tensor.exceeded and not tensor.nonfinite_mismatches
    return "" if is_shown else str(tensor.problem)


def lines(diff: Findings, *, full: bool = False) -> list[Line]:
    """The report. Everything that came from a file is escaped."""
    tones: dict[str, Tone] = {"pass": "pass", "fail": "first bad", "inconclusive": "suspect"}
    main, first_line = focus(diff), Line(headline(diff), tones[diff.verdict])
    facts = [*summary(diff), *(() if main is None else details(main))]
    found = [first_line, *(Line(f"  {label:<14} {value}", "plain") for label, value in facts)]
    found += [Line(f"note: {note}", "plain") for note in diff.notes]
    found += _matches(diff, full)
    found += [Line("", "plain"), Line(f"Limits: {diff.standard}", "muted"), *_table(diff, full)]
    if len(found) > SCREENFUL:
        found += [Line("", "plain"), first_line]
    return [Line(printable(line.text).rstrip(), line.tone) for line in found]


def _matches(diff: Findings, full: bool) -> Iterator[Line]:
    joined = [] if diff.is_ranked and not full else pairs(diff)
    shown = joined if full else joined[:MAX_PAIRS]
    for number, pair in enumerate(shown):
        yield Line(f"{'' if number else 'Pairs:':<11}{pair}", "muted")
    if len(shown) < len(joined):
        yield Line(f"{'':<11}and {len(joined) - len(shown)} more", "muted")
    if left := (diff.unmatched if full else unmatched(diff)):
        yield Line(f"Unmatched: {listed(left, len(left) if full else MAX_FAULTS)}", "muted")


def near_faults(diff: Findings, reach: int = NEIGHBOURS) -> Sequence[int]:
    """The places of the faulty tensors and their neighbours, or else of the one nearest a limit."""
    tensors, main = diff.tensors, focus(diff)
    if diff.is_ranked:
        return range(min(len(tensors), SHORT_TABLE))
    centres = [n for n, t in enumerate(tensors) if t.verdict == "fail" or t is main][:MAX_FAULTS]
    if not centres and tensors:
        first = next((n for n, tensor in enumerate(tensors) if not tensor.ok), None)
        nearest = max(range(len(tensors)), key=lambda n: _share_of_limit(tensors[n]))
        centres = [nearest if first is None else first]
    around = {centre + step for centre in centres for step in range(-reach, reach + 1)}
    return sorted(around & set(range(len(tensors))))


def _share_of_limit(tensor: TensorDiff) -> float:
    errors = relative_errors(tensor)
    if errors is None or not (tensor.limits and all(tensor.limits)):
        return errors.rel_l2 if errors else 0.0
    return max(error / limit for error, limit in zip(errors, tensor.limits, strict=True))


def _table(diff: Findings, full: bool) -> Iterator[Line]:
    total, main = len(diff.tensors), focus(diff)
    if not total:
        return
    shown = range(total) if full or total <= SHORT_TABLE else near_faults(diff)
    names = [printable(full_name(diff.tensors[place])) for place in shown]
    width = min(max(map(len, ["tensor", *names])), 100)

    def row(status: str, name: str, numbers: list[str], rest: str = "") -> str:
        return f"{status:<7}{name:<{width}}{''.join(f' {cell:>12}' for cell in numbers)}  {rest}"

    yield Line(row("", "tensor", columns(diff)), "muted")
    last = -1
    for place, name in zip(shown, names, strict=True):
        if place > last + 1:
            yield Line(row("", "...", []), "muted")
        tensor, last = diff.tensors[place], place
        status = f"{'>' if tensor is main else ' '} {MARKS[tensor.verdict]}"
        yield Line(row(status, name, cells(tensor), remark(tensor)), _tone(tensor, main))
    if len(shown) < total:
        yield Line(f"{len(shown)} of {total:,} tensors are shown; --all lists them all", "muted")


def _tone(tensor: TensorDiff, main: TensorDiff | None) -> Tone:
    if tensor.verdict == "fail":
        return "first bad" if tensor is main else "fail"
    return "suspect" if tensor is main else "plain" if tensor.ok else "doubtful"
