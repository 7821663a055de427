"""Where torch is not installed, whatever fails for lack of it is skipped. CI installs it."""

import importlib.util
import os

import pytest

MAY_SKIP = importlib.util.find_spec("torch") is None and os.environ.get("CI") != "true"


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skipped_if_for_torch((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skipped_if_for_torch((yield))


def skipped_if_for_torch(report):
    if MAY_SKIP and report.failed and "No module named 'torch'" in report.longreprtext:
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, "torch is not installed")
    return report
