"""Putting a run's files into a folder, all or none."""

import contextlib
import ctypes
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from tenspan.testing.runs import layout

_OWN_FILES = (*layout.ARRAY_FILES, layout.META)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def replacing_files(folder: Path) -> Iterator[Path]:
    """An empty folder whose files take the place of the run in `folder` if the block succeeds.

    Files that are no part of a run stay. Whoever has mapped the old files keeps their contents.
    """
    target = folder.resolve()
    require_replaceable(folder)
    target.parent.mkdir(parents=True, exist_ok=True)
    holds_run = any((target / name).exists() for name in layout.ARRAY_FILES)
    fills_in = target.exists() and not holds_run
    staged = (target if fills_in else target.parent) / f".tenspan-{os.urandom(8).hex()}.partial"
    try:
        staged.mkdir()
        yield staged
        for file in staged.iterdir():
            # Otherwise a power cut could leave the new names on data that never reached the disk.
            with file.open("ab") as written:
                os.fsync(written.fileno())
        if holds_run:
            _swap_in(staged, target)
        elif fills_in:
            _move_in(staged, target)
        else:
            staged.rename(target)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def require_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise NotADirectoryError(
            errno.ENOTDIR, "a run is a folder, and this is a file", str(folder)
        )
    if not os.access(folder, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(folder))
    meta = folder / layout.META
    if meta.exists() and not any((folder / name).exists() for name in layout.ARRAY_FILES):
        raise FileExistsError(errno.EEXIST, "this is not a run's; save elsewhere", str(meta))


def _move_in(staged: Path, target: Path) -> None:
    """The folder itself stays, as it may be a mount point or somebody's working directory."""
    moved = []
    # Nothing loads without the output tokens, so they go last.
    names = sorted(os.listdir(staged), key=lambda name: name.startswith(layout.OUTPUT_TOKENS))
    try:
        for name in names:
            moved.append((staged / name).rename(target / name))
    except BaseException:
        for file in moved:
            file.unlink()
        raise


def _swap_in(staged: Path, target: Path) -> None:
    """Leaves the old run, if anything, at `staged`."""
    shutil.copytree(
        target,
        staged,
        symlinks=True,
        ignore=lambda parent, _: _OWN_FILES if Path(parent) == target else (),
        dirs_exist_ok=True,
    )
    is_working_directory = target.samefile(os.curdir)
    if not _exchange(staged, target):
        old = target.rename(staged.with_suffix(".old"))
        try:
            staged.rename(target)
        except BaseException:
            old.rename(target)
            raise
        old.rename(staged)
    if is_working_directory:
        os.chdir(target)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, if the C library and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    return rename is not None and rename(*paths, _RENAME_EXCHANGE) == 0
