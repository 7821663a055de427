"""Replacing a file in one step."""

import contextlib
import errno
import functools
import os
import re
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], *, follow_symlinks: bool = True) -> Iterator[Path]:
    """A temporary file, with `path`'s suffix, that takes its place if the block succeeds.

    The outcome is that of writing to `path`: a new file follows the umask, an old one keeps its
    permissions, and a symbolic link is followed unless `follow_symlinks` is false.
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

    target = given.resolve() if follow_symlinks else given.absolute()
    temporary = target.with_name(_partial_name() + given.suffix)
    mode = stat.S_IMODE(old.st_mode) | stat.S_IWUSR if old else 0o666
    try:
        # Ctrl-C inside Path.touch would leak its descriptor.
        open(str(temporary), "xb", 0, opener=functools.partial(os.open, mode=mode)).close()
        yield temporary
        _flush_to_disk(temporary)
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


def _partial_name() -> str:
    """It is hidden, so that `load` passes over one that is left, and it names its writer."""
    return f".tenspan-{_process_namespace()}-{os.getpid()}-{os.urandom(4).hex()}.partial"


def _process_namespace() -> str:
    """A tag for the machine and container within which a process id has meaning."""
    place = f"{os.uname().nodename} {Path('/proc/self/ns/pid').resolve().name}"
    return f"{zlib.crc32(os.fsencode(place)):08x}"


def remove_abandoned(folder: Path) -> None:
    """Deletes the temporary files that killed processes of this machine left in `folder`."""
    name = re.compile(rf"\.tenspan-{_process_namespace()}-(\d{{1,9}})-[0-9a-f]{{8}}\.partial")
    for path in folder.glob(".tenspan-*"):
        if (found := name.match(path.name)) and not _is_running(int(found[1])):
            with contextlib.suppress(OSError):
                path.unlink()


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)  # Signal 0 only asks whether the process exists.
    except OSError as error:
        return error.errno != errno.ESRCH
    return True


def _flush_to_disk(file: Path) -> None:
    """Before renaming, or a power cut could leave the new name on data that was never written."""
    with file.open("ab") as written:
        os.fsync(written.fileno())


def flush_folder(folder: Path) -> None:
    """Puts the renames made so far on the disk, if its file system can flush a folder."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
