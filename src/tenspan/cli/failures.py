"""How a command ends when it does not succeed."""

import contextlib
import errno
import sys
from collections.abc import Iterator

import typer

from tenspan._core.errors import DeviceError
from tenspan.ops.comparison.result import Result
from tenspan.testing.text import printable

MISMATCH, BAD_INPUT, INCONCLUSIVE = 1, 2, 3  # exit codes


def exit_unless_passed(result: Result) -> None:
    if not result:
        raise typer.Exit(MISMATCH if result.verdict == "fail" else INCONCLUSIVE)


@contextlib.contextmanager
def bad_input_exits() -> Iterator[None]:
    """Turns an error that the user can mend into one line on stderr and exit code 2."""
    try:
        yield
    except (
        OSError,
        ValueError,
        TypeError,
        LookupError,
        BufferError,
        DeviceError,
        MemoryError,
    ) as error:
        print(f"error: {printable(_cause(error))}", file=sys.stderr)
        raise typer.Exit(BAD_INPUT) from error


def _cause(error: Exception) -> str:
    if isinstance(error, OSError):
        cause = str(error) if error.filename is None else f"{error.filename}: {error.strerror}"
        return cause + "; raise the limit with `ulimit -n`" * (error.errno == errno.EMFILE)
    if isinstance(error, KeyError) and error.args:
        return str(error.args[0])  # str(error) would put quotes around a sentence
    return str(error) or type(error).__name__
