"""`tenspan weights`."""

from pathlib import Path
from typing import Annotated

import typer

from tenspan.cli import diff_report, options
from tenspan.cli.failures import bad_input_exits, exit_unless_passed
from tenspan.cli.html_file import html_file
from tenspan.cli.progress import progress_bar
from tenspan.testing.conversion.weights import weights as check_weights


def weights(
    original: Annotated[str, typer.Argument(help="A checkpoint, or a Hugging Face name.")],
    converted: Annotated[str, typer.Argument(help="GGUF, FP8 or compressed-tensors.")],
    slack: diff_report.Slack = 1,
    only: diff_report.Only = None,
    exclude: diff_report.Exclude = None,
    allow_pickle: options.AllowPickle = False,
    as_json: options.AsJson = False,
    html: diff_report.Html = None,
    full: diff_report.All = False,
) -> None:
    """Check that a conversion kept the weights, and show which suffered most.

    Exits 0 on a pass, 1 on a failure, 2 on bad input, and 3 if it cannot tell.
    """
    with bad_input_exits():
        with html_file(html, Path(original), Path(converted)) as write, progress_bar() as progress:
            found = check_weights(
                original,
                converted,
                slack=slack,
                only=only,
                exclude=exclude,
                allow_pickle=allow_pickle,
                progress=progress,
            )
            write(found.to_html)
        diff_report.print_diff(found, as_json=as_json, full=full)
    exit_unless_passed(found)
