"""Keeping a failed call from holding memory."""

import contextlib
import functools
from collections.abc import Callable
from types import FrameType
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


def drops_views_on_error(function: Callable[_P, _R]) -> Callable[_P, _R]:
    @functools.wraps(function)
    def call(*arguments: _P.args, **options: _P.kwargs) -> _R:
        try:
            return function(*arguments, **options)
        except BaseException as error:
            drop_views(error)
            raise

    return call


def drop_views(error: BaseException | None) -> None:
    """A traceback would keep a call's private views, which delay deleters and block `resize`."""
    while error is not None:
        entry = error.__traceback__
        while entry is not None:
            if is_tenspans(entry.tb_frame):
                with contextlib.suppress(RuntimeError):  # it is still running
                    entry.tb_frame.clear()
            entry = entry.tb_next
        error = error.__context__


def is_tenspans(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("tenspan.")
