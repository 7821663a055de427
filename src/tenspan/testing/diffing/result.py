"""The result of `diff`."""

from collections.abc import Iterator

from tenspan.ops.comparison.result import Result
from tenspan.testing.diffing import html, text
from tenspan.testing.diffing.findings import Findings


class Diff(Findings, Result):
    """What `diff`, `replay` or `weights` found. It is truthy on a pass, and prints as a report.

    `tensors` has a `TensorDiff` for each name, in execution order, with the names that only one
    dump has at its end. If `is_ranked`, as for weights, the worst comes first instead. `expected`
    and `actual` name the two sides, `standard` says in words where the limits came from, and
    `notes` are remarks on the result. `unmatched` names the tensors that were left out for want of
    a partner, without failing.

    If the verdict is inconclusive, `doubt` says why, `remedy` what would settle it, and `suspect`
    may name the tensor to look at first.
    """

    def to_html(self) -> str:
        """The report as one self-contained page."""
        return html.page(self)

    def to_text(self, *, full: bool = False) -> str:
        """The printed report. With `full`, it lists every tensor."""
        return "\n".join(line.text for line in text.lines(self, full=full))

    def _json_fields(self) -> dict[str, object]:
        names = ("first_bad", "bad", "suspect", "doubt", "remedy", "expected", "actual", "standard")
        fields = {name: getattr(self, name) for name in (*names, "notes", "unmatched")}
        return fields | {"tensors": [tensor.to_dict() for tensor in self.tensors]}

    def _report_lines(self) -> Iterator[str]:
        return (line.text for line in text.lines(self))
