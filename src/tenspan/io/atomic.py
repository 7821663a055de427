"""Replacing a file in one step."""

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary file, with `path`'s suffix, that takes its place if the block succeeds.

    The outcome is that of writing to `path`: symbolic links are followed, a new file follows the
    umask, and an old one keeps its permissions.
    """
    given = Path(path)
    try:
        old = given.stat()
    except FileNotFoundError:
        old = None
    if old and not stat.S_ISREG(old.st_mode):
        yield given  # a pipe or a device has no contents to protect, and must stay what it is
        return
    if old:
        require_writable(given)

    target = given.resolve()
    temporary = target.with_name(partial_name() + given.suffix)
    mode = stat.S_IMODE(old.st_mode) | stat.S_IWUSR if old else 0o666
    try:
        # Ctrl-C inside Path.touch would leak its descriptor.
        open(str(temporary), "xb", 0, opener=functools.partial(os.open, mode=mode)).close()
        yield temporary
        flush_to_disk(temporary)
        if old:
            temporary.chmod(stat.S_IMODE(old.st_mode))
        temporary.replace(target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(temporary)):
            error.filename = str(given)
        raise


def require_writable(path: Path) -> None:
    """Renaming would replace it without that permission."""
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


def partial_name() -> str:
    """For something unfinished. It is hidden, so that `load` passes over one that is left."""
    return f".tenspan-{os.urandom(8).hex()}.partial"


def flush_to_disk(file: Path) -> None:
    """Before renaming, or a power cut could leave the new name on data that was never written."""
    with file.open("ab") as written:
        os.fsync(written.fileno())
