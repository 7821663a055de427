"""The file that `--html` names."""

import contextlib
from pathlib import Path

from tenspan.io.atomic import replacing
from tenspan.io.formats import FORMATS

# An input also stands for files in its folder or beside it.
_DATA_SUFFIXES = tuple(row.suffix for row in FORMATS)


def html_file(
    html: Path | None, *inputs: Path | None
) -> contextlib.AbstractContextManager[Path | None]:
    """Where to write the page. Enter it first, so that a wrong path wastes no long comparison."""
    if html is None:
        return contextlib.nullcontext()
    if html.exists() and (
        html.suffix.lower() in _DATA_SUFFIXES or any(map(html.samefile, filter(None, inputs)))
    ):
        raise ValueError(f"--html {html} would overwrite data; choose a name that ends in .html")
    return replacing(html)
