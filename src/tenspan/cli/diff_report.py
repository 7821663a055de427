"""The options and the output that `diff`, `replay` and `weights` share."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from tenspan.testing.diffing import text
from tenspan.testing.diffing.result import Diff

Slack = Annotated[float, typer.Option(metavar="X", help="Multiply the limits by X.")]
Rules = Annotated[
    list[str] | None,
    typer.Option("--map", metavar="RULE", help="Join names, as 'l_out-{n}=h.{n}'. Repeatable."),
]
Only = Annotated[
    list[str] | None, typer.Option(metavar="GLOB", help="Compare these names alone. Repeatable.")
]
Exclude = Annotated[
    list[str] | None, typer.Option(metavar="GLOB", help="Leave these names out. Repeatable.")
]
All = Annotated[bool, typer.Option("--all", help="List every tensor, not only those near a fault.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as a page.")]

_STYLES = {
    "pass": "bold green",
    "first bad": "bold red",
    "fail": "red",
    "suspect": "bold yellow",
    "doubtful": "yellow",
    "muted": "dim",
}


def print_diff(found: Diff, *, as_json: bool, full: bool) -> None:
    if as_json:
        print(json.dumps(found.to_dict(), indent=2, allow_nan=False))
        return
    with Console() as console:
        for line, tone in text.lines(found, full=full):
            console.out(line, style=_STYLES.get(tone), highlight=False)
