"""Self-contained HTML pages, from the files in templates/."""

import functools
from typing import TYPE_CHECKING

from tenspan.testing.text import printable

if TYPE_CHECKING:
    import jinja2


def render(template_name: str, **values: object) -> str:
    """The page, with markup in every value escaped. Templates also have a `printable` filter."""
    return _environment().get_template(template_name).render(values)


@functools.cache
def _environment() -> "jinja2.Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tenspan.testing"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["printable"] = printable
    return environment
