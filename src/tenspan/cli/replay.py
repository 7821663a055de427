"""`tenspan replay`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from tenspan.cli import diff_report, options
from tenspan.cli.failures import bad_input_exits, exit_unless_passed
from tenspan.cli.html_file import html_file
from tenspan.cli.progress import progress_bar
from tenspan.testing.reference.loading import load_tokenizer
from tenspan.testing.reference.prompts import encode
from tenspan.testing.replaying.replay import replay as replay_dump


def replay(
    model: Annotated[str, typer.Argument(help="A Hugging Face name or folder.")],
    dump: Annotated[Path, typer.Argument(help="The port's tensors.")],
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The text that the port ran.")
    ] = None,
    tokens: Annotated[
        str | None, typer.Option(metavar="1,2,3", help="The token ids that the port ran.")
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="What the port computes in, if not the dump's dtype."),
    ] = None,
    slack: diff_report.Slack = 1,
    rules: diff_report.Rules = None,
    only: diff_report.Only = None,
    exclude: diff_report.Exclude = None,
    dtype: options.DType = None,
    shape: options.Shape = None,
    allow_pickle: options.AllowPickle = False,
    device: Annotated[str | None, typer.Option(help="Where the model runs, such as cuda.")] = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.AsJson = False,
    html: diff_report.Html = None,
    full: diff_report.All = False,
) -> None:
    """Name every faulty tensor in a port's dump, by running the model on the port's own values.

    A dump that Trace.watch recorded needs neither --prompt nor --tokens.

    Exits 0 on a pass, 1 on a failure, 2 on bad input, and 3 if it cannot tell.
    """
    with bad_input_exits():
        ids = _token_ids(model, prompt, tokens, trust_remote_code)
        with html_file(html, dump) as write, progress_bar() as progress:
            found = replay_dump(
                model,
                dump,
                inputs=ids,
                precision=precision,
                slack=slack,
                map=rules,
                only=only,
                exclude=exclude,
                dtype=dtype,
                shape=options.parse_shape(shape),
                allow_pickle=allow_pickle,
                device=device,
                trust_remote_code=trust_remote_code,
                progress=progress,
            )
            write(found.to_html)
        diff_report.print_diff(found, as_json=as_json, full=full)
    exit_unless_passed(found)


def _token_ids(
    model: str, prompt: str | None, tokens: str | None, trust_remote_code: bool
) -> list[int] | None:
    if prompt is not None and tokens is not None:
        raise ValueError("--prompt and --tokens both say what the port ran; pass one")
    if prompt is not None:
        return list(encode(0, prompt, load_tokenizer(model, trust_remote_code)))
    if tokens is None:
        return None
    ids = re.split(r"[\s,]+", tokens.strip("[], \n"))
    if not all(each.isascii() and each.isdigit() and len(each) < 12 for each in ids):
        raise ValueError(f"--tokens takes ids with commas between them, as 1,2,3, not {tokens!r}")
    return [*map(int, ids)]
