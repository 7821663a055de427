"""The list of commands, and the standard streams that they write to."""

import io
import sys
from typing import Any, TextIO

import typer
from typer.core import TyperCommand, TyperGroup

from tenspan.cli.audit import audit
from tenspan.cli.diff import diff
from tenspan.cli.info import info
from tenspan.cli.record import record
from tenspan.cli.replay import replay
from tenspan.cli.show import show
from tenspan.cli.verify import verify
from tenspan.cli.weights import weights


class _Output(io.FileIO):
    """Discards what is written once the reader, such as `head`, has closed the pipe."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def _ignoring_closed_pipe(stream: TextIO) -> TextIO:
    raw = _Output(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(
        io.BufferedWriter(raw), stream.encoding, stream.errors, line_buffering=True
    )


class _PlainFlags:
    """typer's help shows `<bool>` after a flag, as if it took a value."""

    def get_params(self, ctx: Any) -> Any:
        parameters = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class _Command(_PlainFlags, TyperCommand):
    pass


class _Group(_PlainFlags, TyperGroup):
    pass


class _App(typer.Typer):
    def command(self, *arguments: Any, **options: Any) -> Any:
        return super().command(*arguments, cls=_Command, **options)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        # The exit code is the verdict. On a closed pipe, typer and rich would both exit with 1.
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) and stream is getattr(sys, f"__{name}__"):
                setattr(sys, name, _ignoring_closed_pipe(stream))
        return super().__call__(*arguments, **options)


app = _App(cls=_Group, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def tenspan() -> None:
    """Inspect tensors, and check an inference engine's output."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal cannot show must not cost the verdict.
        sys.stdout.reconfigure(errors="backslashreplace")


app.command()(audit)
app.command()(info)
app.command()(show)
app.command()(diff)
app.command()(replay)
app.command()(weights)
app.command()(verify)
app.command()(record)
