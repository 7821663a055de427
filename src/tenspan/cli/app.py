"""The list of commands."""

import io
import sys

import typer

from tenspan.cli.diff import diff
from tenspan.cli.info import info
from tenspan.cli.record import record
from tenspan.cli.show import show
from tenspan.cli.verify import verify

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def tenspan() -> None:
    """Inspect tensors, and check an inference engine's output."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal cannot show must not cost the verdict.
        sys.stdout.reconfigure(errors="backslashreplace")


app.command()(info)
app.command()(show)
app.command()(diff)
app.command()(verify)
app.command()(record)
