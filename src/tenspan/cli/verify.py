"""`tenspan verify`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from tenspan import testing
from tenspan.cli import options
from tenspan.cli.failures import bad_input_exits, exit_unless_passed
from tenspan.cli.html_file import html_file
from tenspan.testing.verification.text import SELF_COMPARISON


def verify(
    golden: Annotated[Path, typer.Argument(help="A run's folder, or a TensorRT-LLM tokens file.")],
    run: Annotated[Path, typer.Argument(help="The engine's run, in either form.")],
    policy: Annotated[
        str,
        typer.Option(metavar="NAME", help=f"exact, differs, or one of {options.PRECISION_NAMES}."),
    ] = "exact",
    limit: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=X", help="Change a limit of the policy, such as max_kl=0.2."),
    ] = None,
    fields: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B",
            help="Exactly what the run must hold, of log_probs, top_log_probs, logits "
            "and context_logits.",
        ),
    ] = None,
    sequences: Annotated[
        int | None, typer.Option(metavar="N", help="Expect the best N beams, or N greedy copies.")
    ] = None,
    flaky: Annotated[
        list[str] | None,
        typer.Option(metavar="REQUEST:BEAM", help="An output not to compare; may be repeated."),
    ] = None,
    vocab_size: Annotated[
        int | None, typer.Option(metavar="N", help="Ignore logits from column N on.")
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A Hugging Face name or folder, to show tokens as text."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a page of every step.")
    ] = None,
    inputs: options.Inputs = None,
    pad_id: options.PadId = None,
    end_id: options.EndId = None,
) -> None:
    """Check an engine's run against a golden.

    Exit 0 on a pass, 1 on a failure, 2 on bad input, and 3 if the check is inconclusive.
    """
    with bad_input_exits():
        chosen = testing.Policy(policy, **dict(map(_limit, options.items(limit))))
        expected, actual = (
            testing.Run.load(path, inputs=inputs, pad_id=pad_id, end_id=end_id)
            for path in (golden, run)
        )
        if golden.samefile(run):
            actual = expected  # The report then says so.
            if as_json:
                print(f"note: {SELF_COMPARISON}", file=sys.stderr)
        with html_file(html, golden, run, inputs) as write:
            report = testing.verify(
                expected,
                actual,
                chosen,
                fields=None if fields is None else options.items(fields),
                sequences=sequences,
                flaky=[_flaky_pair(text, expected) for text in options.items(flaky)],
                vocab_size=vocab_size,
                tokenizer=tokenizer,
            )
            write(report.to_html)
        print(json.dumps(report.to_dict(), indent=2) if as_json else report)
    exit_unless_passed(report)


def _limit(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name.replace("-", "_"), float(value)
    except ValueError:
        raise ValueError(f"--limit takes NAME=X, such as max_kl=0.2, not {text!r}") from None


def _flaky_pair(text: str, golden: testing.Run) -> tuple[int | str, int]:
    requests = {str(request): request for request in golden.prompts}
    request, _, beam = (text, "", "0") if text in requests else text.rpartition(":")
    if request not in requests or not beam.isdecimal():
        raise ValueError(f"--flaky takes REQUEST:BEAM, for a request of the golden, not {text!r}")
    return requests[request], int(beam)
