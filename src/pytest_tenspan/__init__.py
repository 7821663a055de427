"""tenspan's pytest plugin.

pytest imports it into every test run wherever tenspan is installed. So it lies beside the package
and imports nothing of that, or NumPy, until a test uses the fixture.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from tenspan.testing import Policy, Report, Run

__all__ = ["check_golden"]

_UPDATED = pytest.StashKey[set[Path]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tenspan").addoption(
        "--tenspan-update",
        action="store_true",
        help="write the goldens of the tests that use check_golden",
    )


@pytest.fixture
def check_golden(request: pytest.FixtureRequest) -> "Callable[..., Report]":
    """`check_golden(run, policy="exact", **options)` verifies against `goldens/<test name>`."""
    from tenspan.testing.goldens.checker import check_against, golden_folder

    folder = golden_folder(request.path, request.node.name)
    updated = request.config.stash.setdefault(_UPDATED, set())

    def check(run: "Run", policy: "str | Policy" = "exact", **options: Any) -> "Report":
        __tracebackhide__ = True
        # A second run for the same folder is checked against the first, as it will be from now on.
        update = request.config.getoption("tenspan_update") and folder not in updated
        report = check_against(folder, run, policy, options, update)
        updated.add(folder)
        return report

    return check
