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
    if old and not os.access(given, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(given))

    target = given.resolve()
    temporary = target.with_name(f".tenspan-{os.urandom(8).hex()}.partial{given.suffix}")
    mode = stat.S_IMODE(old.st_mode) | stat.S_IWUSR if old else 0o666
    try:
        # Ctrl-C inside Path.touch would leak its descriptor.
        open(str(temporary), "xb", 0, opener=functools.partial(os.open, mode=mode)).close()
        yield temporary
        # Otherwise a power cut could leave the new name on data that never reached the disk.
        with temporary.open("ab") as written:
            os.fsync(written.fileno())
        if old:
            temporary.chmod(stat.S_IMODE(old.st_mode))
        temporary.replace(target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(temporary)):
            error.filename = str(given)
        raise
