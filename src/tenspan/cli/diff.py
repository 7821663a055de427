"""`tenspan diff`."""

from pathlib import Path
from typing import Annotated

import typer

from tenspan.cli import diff_report, options
from tenspan.cli.failures import bad_input_exits, exit_unless_passed
from tenspan.cli.html_file import html_file
from tenspan.cli.progress import progress_bar
from tenspan.testing.diffing.diff import diff as diff_dumps


def diff(
    expected: Annotated[Path, typer.Argument(help="The reference's dump.")],
    actual: Annotated[Path, typer.Argument(help="The dump to check.")],
    baseline: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A correct run on the same input, whose errors set the limits."
        ),
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(metavar="DTYPE", help="What the engine computes in, if not the dumps' dtype."),
    ] = None,
    slack: diff_report.Slack = 1,
    atol: Annotated[float | None, typer.Option(help="Judge every element, absolutely.")] = None,
    rtol: Annotated[float | None, typer.Option(help="Judge every element, relatively.")] = None,
    rules: diff_report.Rules = None,
    only: diff_report.Only = None,
    exclude: diff_report.Exclude = None,
    dtype: options.DType = None,
    shape: options.Shape = None,
    allow_pickle: options.AllowPickle = False,
    as_json: options.AsJson = False,
    html: diff_report.Html = None,
    full: diff_report.All = False,
) -> None:
    """Find the first tensor that differs between two dumps by more than rounding.

    Exits 0 on a pass, 1 on a failure, 2 on bad input, and 3 if it takes `replay` to tell.
    """
    with bad_input_exits():
        with html_file(html, expected, actual, baseline) as write, progress_bar() as progress:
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
                exclude=exclude,
                dtype=dtype,
                shape=options.parse_shape(shape),
                allow_pickle=allow_pickle,
                progress=progress,
            )
            write(found.to_html)
        diff_report.print_diff(found, as_json=as_json, full=full)
    exit_unless_passed(found)
