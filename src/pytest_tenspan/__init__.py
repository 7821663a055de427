"""tenspan's pytest plugin.

pytest imports it into every test run wherever tenspan is installed. So it lies beside the package
and imports nothing of that, or NumPy, until a test uses the fixture.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from tenspan.testing import Policy, Report, Run

__all__ = ["check_golden"]

_UPDATED = pytest.StashKey[set[Path]]()
_PASSED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tenspan").addoption(
        "--tenspan-update",
        action="store_true",
        help="write the goldens of the tests that use check_golden",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: "pytest.CallInfo[None]") -> None:
    item.stash[_PASSED] = call.when == "call" and call.excinfo is None


@pytest.fixture
def check_golden(request: pytest.FixtureRequest) -> "Iterator[Callable[..., Report]]":
    """`check_golden(run, policy="exact", **options)` verifies against `goldens/<test name>`.

    The folder lies beside the test file, and `options` are those of `verify`. A missing golden
    fails, and `pytest --tenspan-update` writes it.
    """
    from tenspan.testing.fixture import can_be_golden, check_against, golden_folder

    folder = golden_folder(request.path, request.node.name)
    updated = request.config.stash.setdefault(_UPDATED, set())
    was_called = False

    def check(run: "Run", policy: "str | Policy" = "exact", **options: Any) -> "Report":
        __tracebackhide__ = True
        nonlocal was_called
        was_called = True
        # A second run for the same folder is checked against the first, as it will be from now on.
        update = request.config.getoption("tenspan_update") and folder not in updated
        report = check_against(folder, run, policy, options, update)
        if can_be_golden(policy):
            updated.add(folder)
        return report

    yield check
    if request.node.stash.get(_PASSED, False) and not was_called:  # a loop over no runs, say
        request.node.warn(pytest.PytestWarning("this test passed without calling check_golden"))
