"""tenspan's pytest plugin.

pytest imports it into every test run wherever tenspan is installed. So it lies beside the package
and imports nothing of that, or NumPy, until a test uses the fixture.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from tenspan.testing import Policy, Report, Run

__all__ = ["check_golden"]

_UPDATE = "tenspan_update"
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


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """Lists what an update did. The tests' reports carry it, so it also arrives from xdist."""
    if not terminalreporter.config.getoption(_UPDATE):
        return
    lines = {
        line
        for reports in terminalreporter.stats.values()
        for report in reports
        if isinstance(report, pytest.TestReport)
        for name, line in report.user_properties
        if name == _UPDATE
    }
    terminalreporter.section("goldens")
    for line in sorted(map(str, lines)) or ["none was written"]:
        terminalreporter.line(line)


@pytest.fixture
def check_golden(request: pytest.FixtureRequest) -> "Iterator[Callable[..., Report]]":
    """`check_golden(run, policy="exact", **options)` verifies against `goldens/<test name>`.

    The folder lies beside the test file, and `options` are those of `verify`. A missing golden
    fails, and `pytest --tenspan-update` writes it, but never over a recorded reference.
    """
    from tenspan.testing.fixture import Golden, can_be_golden

    node = request.node
    was_called = has_first_run = False

    def check(run: "Run", policy: "str | Policy" = "exact", **options: Any) -> "Report":
        __tracebackhide__ = True
        nonlocal was_called, has_first_run
        was_called = True
        classes = [parent.name for parent in node.listchain() if isinstance(parent, pytest.Class)]
        golden = Golden(request.path, classes, node.name, _is_inherited(node, classes))
        # An update stores the test's first run, and checks the others against that one.
        is_stored = can_be_golden(policy) and not has_first_run
        has_first_run |= is_stored
        if is_stored and request.config.getoption(_UPDATE):
            done = golden.update(run, policy, options, is_known_bad=_is_expected_to_fail(node))
            node.user_properties.append((_UPDATE, done))
        return golden.check(run, policy, options, is_stored)

    yield check
    if node.stash.get(_PASSED, False) and not was_called:  # A loop over no runs, for example.
        node.warn(pytest.PytestWarning("this test passed without calling check_golden"))


def _is_expected_to_fail(node: pytest.Item) -> bool:
    marks = node.iter_markers("xfail")
    return any(any(mark.args or [mark.kwargs.get("condition", True)]) for mark in marks)


def _is_inherited(node: pytest.Item, classes: list[str]) -> bool:
    """Whether the test was defined elsewhere, so that one definition may serve several tests."""
    if not isinstance(node, pytest.Function):
        return True
    defined_as = (node.function.__module__, getattr(node.function, "__qualname__", None))
    return defined_as != (node.module.__name__, ".".join([*classes, node.originalname]))
