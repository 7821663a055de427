"""`tenspan diff`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from tenspan.cli import options
from tenspan.cli.failures import MISMATCH, bad_input_exits
from tenspan.cli.html_file import html_file
from tenspan.cli.progress import progress_bar
from tenspan.testing.diffing import text
from tenspan.testing.diffing.diff import diff as diff_dumps

_STYLES = {"pass": "bold green", "first bad": "bold red", "fail": "red", "muted": "dim"}


def diff(
    expected: Annotated[Path, typer.Argument(help="The reference's dump.")],
    actual: Annotated[Path, typer.Argument(help="The dump to check.")],
    baseline: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A correct run on the same input: allow twice its errors."
        ),
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(metavar="DTYPE", help="What the engine computes in, if not the dumps' dtype."),
    ] = None,
    slack: Annotated[float, typer.Option(help="Multiply the limits, as deep models need.")] = 1,
    atol: Annotated[float | None, typer.Option(help="Judge every element, absolutely.")] = None,
    rtol: Annotated[float | None, typer.Option(help="Judge every element, relatively.")] = None,
    rules: Annotated[
        list[str] | None,
        typer.Option("--map", metavar="RULE", help="Join names, as 'l_out-{n}=h.{n}'. Repeatable."),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Compare these names alone. Repeatable."),
    ] = None,
    dtype: options.DType = None,
    shape: options.Shape = None,
    allow_pickle: options.AllowPickle = False,
    as_json: options.AsJson = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a page with a heat map.")
    ] = None,
) -> None:
    """Find the first tensor that differs between two dumps by more than rounding.

    Exits 0 if they match, 1 if they differ, and 2 on bad input.
    """
    with bad_input_exits():
        with html_file(html, expected, actual, baseline) as page, progress_bar() as progress:
            found = diff_dumps(
                expected,
                actual,
                baseline=baseline,
                precision=precision,
                slack=slack,
                atol=atol,
                rtol=rtol,
                map=rules,
                only=only,
                dtype=dtype,
                shape=options.parse_shape(shape),
                allow_pickle=allow_pickle,
                progress=progress,
            )
            if page is not None:
                page.write_text(found.to_html(), encoding="utf-8")
        if as_json:
            print(json.dumps(found.to_dict(), indent=2, allow_nan=False))
        else:
            with Console() as console:
                for line, tone in text.lines(found):
                    console.out(line, style=_STYLES.get(tone), highlight=False)
    if not found.ok:
        raise typer.Exit(MISMATCH)
