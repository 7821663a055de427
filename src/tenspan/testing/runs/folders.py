"""Putting a run's files into a folder, all or none."""

import contextlib
import ctypes
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from tenspan.io.atomic import flush_to_disk, partial_name, require_writable
from tenspan.testing.runs import format1

_OWN_FILES = format1.FILES
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def replacing_files(folder: Path) -> Iterator[Path]:
    """An empty folder whose files take the place of the run in `folder` if the block succeeds.

    Files that are no part of a run are not touched. Whoever has mapped the old files keeps their
    contents.
    """
    target = folder.resolve()
    require_replaceable(folder)
    target.parent.mkdir(parents=True, exist_ok=True)
    goes_whole = not target.exists() or _is_exchangeable(target)
    staged = (target.parent if goes_whole else target) / partial_name()
    try:
        staged.mkdir()
        yield staged
        for file in staged.iterdir():
            flush_to_disk(file)
        if not target.exists():
            staged.rename(target)
        elif not (goes_whole and _exchange(staged, target)):
            _move_in(staged, target)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def require_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise NotADirectoryError(
            errno.ENOTDIR, "a run is a folder, and this is a file", str(folder)
        )
    require_writable(folder)
    meta = folder / format1.META
    if meta.exists() and not any(
        (folder / name).exists() for name in _OWN_FILES if name != meta.name
    ):
        raise FileExistsError(errno.EEXIST, "this is not a run's; save elsewhere", str(meta))


def replaces(folder: Path, source: Path) -> bool:
    """Whether saving a run into `folder` would replace `source`, a file or a folder."""
    replaced = (folder, *(folder / name for name in _OWN_FILES))
    return any(path.exists() and path.samefile(source) for path in replaced)


def _is_exchangeable(folder: Path) -> bool:
    """Whether it holds a run and nothing else, and another folder could take its place."""
    names = set(os.listdir(folder))
    return (
        bool(names)
        and names <= set(_OWN_FILES)
        and os.access(folder.parent, os.W_OK)
        and not (folder.is_mount() or folder.samefile(os.curdir))
    )


def _move_in(staged: Path, target: Path) -> None:
    """File by file. Nothing loads without the output tokens, so they leave first and come last."""
    names = sorted(_OWN_FILES, key=lambda name: name.startswith(format1.OUTPUT_TOKENS))
    old = staged.with_suffix(".old")
    moves = [(target / name, old / name) for name in reversed(names)]
    moves += [(staged / name, target / name) for name in names]
    moves = [(source, place) for source, place in moves if os.path.lexists(source)]
    old.mkdir()
    started = []
    try:
        for source, place in moves:
            started.append((source, place))
            source.rename(place)
    except BaseException:
        for source, place in reversed(started):
            if not os.path.lexists(source):
                place.rename(source)
        old.rmdir()
        raise
    shutil.rmtree(old)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, if the C library and the file system can."""
    shutil.copymode(second, first)
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    return rename is not None and rename(*paths, _RENAME_EXCHANGE) == 0
