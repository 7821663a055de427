"""`tenspan audit`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from tenspan import testing
from tenspan.cli import options
from tenspan.cli.failures import bad_input_exits, exit_unless_passed
from tenspan.cli.html_file import html_file
from tenspan.cli.progress import progress_bar


def audit(
    url: Annotated[str, typer.Argument(help="The server, or a folder that --save wrote.")],
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The original model: a Hugging Face name or folder."),
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"What the server is meant to be: one of {options.PRECISION_NAMES}.",
            show_default="the checkpoint's",
        ),
    ] = None,
    probe: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Send only these probes, besides prose and copy."),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Send fewer, shorter requests.")] = False,
    max_context: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="The most tokens in one request.",
            show_default="4096, or 1024 with --quick",
        ),
    ] = None,
    device: Annotated[
        str, typer.Option(help="Where the model runs: cpu, cuda, cuda:N, or auto for every GPU.")
    ] = "cpu",
    save: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keep the replies, to judge them later.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a page with a chart.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="If not the model's own.")
    ] = None,
    served_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which one, if the server has several.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Choose other prompts.")] = 0,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="How long one reply may take.",
            show_default="90, and more for each token",
        ),
    ] = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Check a running server against the model that it claims to serve.

    A key is read from TENSPAN_API_KEY. Exit 0 on a pass, 1 on a failure, 2 on bad input, and 3 if
    the check is inconclusive.
    """
    with bad_input_exits():
        with html_file(html) as write:
            with progress_bar() as progress:
                report = testing.audit(
                    url,
                    model,
                    precision=precision,
                    probes=None if probe is None else options.items(probe),
                    quick=quick,
                    max_context=max_context,
                    device=device,
                    save=save,
                    tokenizer=tokenizer,
                    served_model=served_model,
                    seed=seed,
                    timeout=timeout,
                    trust_remote_code=trust_remote_code,
                    progress=progress,
                )
            write(report.to_html)
        print(json.dumps(report.to_dict(), indent=2) if as_json else report)
    exit_unless_passed(report)
