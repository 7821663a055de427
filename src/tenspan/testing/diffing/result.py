"""The result of `diff`."""

from collections.abc import Iterator

from tenspan.ops.comparison.result import Result
from tenspan.testing.diffing import html, text
from tenspan.testing.diffing.findings import Findings


class Diff(Findings, Result):
    """What `diff` found. It is truthy when it passes, and prints as a report.

    `tensors` has a `TensorDiff` for each name, in execution order, with the names that only one
    dump has at its end. `expected` and `actual` name the dumps, `standard` says in words where the
    limits came from, and `notes` are remarks on the result.
    """

    def to_html(self) -> str:
        """The report as one self-contained page."""
        return html.page(self)

    def _json_fields(self) -> dict[str, object]:
        names = ("first_bad", "expected", "actual", "standard", "notes")
        fields = {name: getattr(self, name) for name in names}
        return fields | {"tensors": [tensor.to_dict() for tensor in self.tensors]}

    def _report_lines(self) -> Iterator[str]:
        return (line.text for line in text.lines(self))
