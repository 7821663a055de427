"""Measuring the peak of host memory that a job needs."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def in_new_process(function: Callable[..., float], *arguments: object) -> float:
    """In this process, allocators would reuse what earlier rows freed, and so hide a peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_growth(job: Callable[[], object]) -> int:
    """The most bytes that are resident during `job`, beyond those that were before it."""
    Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
    before = _status("VmRSS")
    job()
    return _status("VmHWM") - before


def _status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
