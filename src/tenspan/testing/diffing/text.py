"""A diff in words, for the terminal and the page."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from tenspan.testing.diffing.findings import Findings, TensorDiff, first_failure, relative_errors
from tenspan.testing.diffing.limits import LABELS, percent
from tenspan.testing.text import printable

SCREENFUL = 30  # A report with more lines repeats its first line at the end.

Tone = Literal["pass", "fail", "first bad", "muted", "plain"]


class Line(NamedTuple):
    text: str
    tone: Tone


def headline(diff: Findings) -> str:
    total = len(diff.tensors)
    if diff.ok:
        return f"PASS: all {total:,} tensors match" if total > 1 else "PASS: the tensor matches"
    if (bad := first_failure(diff.tensors)) is None:
        return "FAIL: nothing was compared"
    failed = sum(not tensor.ok for tensor in diff.tensors)
    return f"FAIL: the first bad tensor is {full_name(bad)}; {failed:,} of {total:,} fail"


def full_name(tensor: TensorDiff) -> str:
    is_renamed = tensor.actual_name not in (None, tensor.name)
    return f"{tensor.name} ({tensor.actual_name})" if is_renamed else tensor.name


def details(tensor: TensorDiff) -> Iterator[tuple[str, str]]:
    """What there is to say of a bad tensor, as labels and values."""
    yield "problem", str(tensor.problem)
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
        yield "max abs error", f"{tensor.max_abs_error:.4g} at {tensor.max_abs_index}"
        yield "cosine", f"{tensor.cosine:.6f}"
    if tensor.first_mismatches:
        yield "first at", ", ".join(map(str, tensor.first_mismatches[:5]))


def cells(tensor: TensorDiff) -> list[str]:
    """The three relative errors and the largest absolute one, with * on those over a limit."""
    if (errors := relative_errors(tensor)) is None or tensor.max_abs_index is None:
        return ["-"] * 4
    marked = ["*" * (name in tensor.exceeded) + percent(getattr(errors, name)) for name in LABELS]
    return [*marked, f"{tensor.max_abs_error:.3g}"]


def remark(tensor: TensorDiff) -> str:
    """What the numbers on a tensor's line do not show."""
    if tensor.ok:
        return "" if tensor.count else "empty"
    is_shown = tensor.exceeded and not tensor.nonfinite_mismatches
    return "" if is_shown else str(tensor.problem)


def lines(diff: Findings) -> list[Line]:
    """The report. Everything that came from a file is escaped."""
    bad = first_failure(diff.tensors)
    first_line = Line(headline(diff), "pass" if diff.ok else "first bad")
    found = [first_line]
    if bad is not None:
        found += [Line(f"  {label:<14} {value}", "plain") for label, value in details(bad)]
    found += [Line(f"note: {note}", "plain") for note in diff.notes]
    found += [Line("", "plain"), Line(f"Limits: {diff.standard}", "muted"), *_table(diff, bad)]
    if len(found) > SCREENFUL:
        found += [Line("", "plain"), first_line]
    return [Line(printable(line.text).rstrip(), line.tone) for line in found]


def _table(diff: Findings, bad: TensorDiff | None) -> Iterator[Line]:
    if not diff.tensors:
        return
    names = [printable(full_name(tensor)) for tensor in diff.tensors]
    width = min(max(map(len, ["tensor", *names])), 60)

    def row(status: str, name: str, numbers: list[str], rest: str = "") -> str:
        return f"{status:<7}{name:<{width}}{''.join(f' {cell:>12}' for cell in numbers)}  {rest}"

    yield Line(row("", "tensor", [*LABELS.values(), "max abs"]), "muted")
    for name, tensor in zip(names, diff.tensors, strict=True):
        tone: Tone = "plain" if tensor.ok else "first bad" if tensor is bad else "fail"
        status = {"plain": "  ok", "fail": "  FAIL", "first bad": "> FAIL"}[tone]
        yield Line(row(status, name, cells(tensor), remark(tensor)), tone)
