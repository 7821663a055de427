"""The file that `--html` names."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from tenspan.io.atomic import replacing
from tenspan.io.formats import FORMATS

# An input also stands for files in its folder or beside it.
_DATA_SUFFIXES = tuple(row.suffix for row in FORMATS)


@contextlib.contextmanager
def html_file(
    html: Path | None, *inputs: Path | None
) -> Iterator[Callable[[Callable[[], str]], object]]:
    """Gives a function that renders and writes the page, if one was asked for.

    Enter it first, so that a wrong path wastes no long comparison.
    """
    if html is None:
        yield lambda render: None
        return
    if html.exists() and (
        html.suffix.lower() in _DATA_SUFFIXES or any(map(html.samefile, filter(None, inputs)))
    ):
        raise ValueError(f"--html {html} would overwrite data; choose a name that ends in .html")
    with replacing(html) as page:
        yield lambda render: page.write_text(render(), encoding="utf-8")
