"""A run's folder: which of its files hold the run, and replacing them in one step.

A save writes a hidden file and renames it to `run.safetensors`. A run of format 1 is several files,
which one rename cannot remove, so there the new file is first renamed onto `output_tokens.npy`,
without which the old run cannot load. Readers know it by its contents. The other old files are then
deleted, and it takes its own name. At every moment the folder holds the old run or the new one.
"""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from tenspan._core.errors import FormatError
from tenspan.io.atomic import flush_folder, remove_abandoned, replacing, require_writable
from tenspan.io.opened import OpenFile
from tenspan.io.safetensors import is_safetensors
from tenspan.testing.runs import format1, format2
from tenspan.testing.runs.stored import StoredRun, require_storable

RUN_FILE = "run.safetensors"

_NO_OPTIONS = format1.Options()


def read_run(path: Path, options: format1.Options = _NO_OPTIONS) -> StoredRun:
    for given in (path, options.inputs):
        if given is not None and not given.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(given))
    if path.is_dir():
        return _read_folder(path, options)
    if path.suffix == ".safetensors":
        return format2.read(OpenFile(path))
    if path.suffix == ".npy":
        return format1.read_trtllm(path, options)
    raise FormatError(f"{path} is neither a run's folder nor TensorRT-LLM's .npy tokens file")


def holds_run(folder: Path) -> bool:
    """Whether the folder has the file that a run of either format starts from."""
    return any(os.path.lexists(folder / name) for name in (format1.OUTPUT_TOKENS, RUN_FILE))


def _read_folder(folder: Path, options: format1.Options) -> StoredRun:
    def read_format1() -> StoredRun:
        if os.path.lexists(folder / RUN_FILE):
            raise FormatError(
                f"{folder} holds both {RUN_FILE} and {format1.OUTPUT_TOKENS}, so it is unclear "
                "which run is meant: delete the stale one, or give each run its own folder"
            )
        return format1.read_folder(folder, options)

    if (run := _read_by_output_tokens(folder, read_format1)) is not None:
        return run
    if os.path.lexists(folder / RUN_FILE):
        return format2.read(OpenFile(folder / RUN_FILE))
    format1.read_meta(folder)  # It may name a later format, which is the better explanation.
    raise FormatError(
        f"{folder} has neither {RUN_FILE} nor {format1.OUTPUT_TOKENS}, so it holds no run: pass a "
        "folder that Run.save or `tenspan record` wrote, or TensorRT-LLM's tokens file"
    )


def _read_by_output_tokens(folder: Path, read_format1: Callable[[], StoredRun]) -> StoredRun | None:
    """The run that `output_tokens.npy` belongs to, or None if there is no such file.

    A save replaces that file before it deletes any other. So if the file is still in place after
    the others were read, they were all the same run's. Otherwise this starts again.
    """
    while tokens := _open(folder / format1.OUTPUT_TOKENS):
        if is_safetensors(tokens):
            return format2.read(tokens)
        try:
            run = read_format1()
        except (FormatError, FileNotFoundError):
            if _is_in_place(tokens):
                raise
        else:
            if _is_in_place(tokens):
                return run
    return None


def _open(path: Path) -> OpenFile | None:
    try:
        return OpenFile(path)
    except FileNotFoundError:
        return None


def _is_in_place(file: OpenFile) -> bool:
    try:
        return os.path.samestat(os.fstat(file.descriptor), file.path.stat())
    except FileNotFoundError:
        return False


def write_run(run: StoredRun, folder: Path) -> None:
    require_storable(run)
    writer = format2.Writer(run)
    over_format1 = require_replaceable(folder)
    if _is_blank(run) and holds_run(folder) and not _is_blank(read_run(folder)):
        raise ValueError(
            f"this run has no outputs, and would replace the outputs in {folder}: "
            "add its outputs first, or save it elsewhere"
        )
    target = folder / (format1.OUTPUT_TOKENS if over_format1 else RUN_FILE)
    with _created(folder.resolve()):
        remove_abandoned(folder)
        # A link may lead to a file that other goldens share, so the link itself is replaced.
        with replacing(target, follow_symlinks=False) as partial, partial.open("wb") as out:
            writer.write(out)
    if over_format1:
        _retire_format1(folder)


def _is_blank(run: StoredRun) -> bool:
    return not any(o.tokens or o.context_logits is not None for o in run.outputs.values())


@contextlib.contextmanager
def _created(folder: Path) -> Iterator[None]:
    """Creates the folder and its parents, and removes the new ones again if the block fails."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for path in missing:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise


def _retire_format1(folder: Path) -> None:
    flush_folder(folder)  # Or a power cut could bring back the old tokens without their values.
    for name in format1.FILES:
        if name != format1.OUTPUT_TOKENS:
            (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(FileNotFoundError):  # Another writer has just renamed it.
        (folder / format1.OUTPUT_TOKENS).replace(folder / RUN_FILE)


def require_replaceable(folder: Path) -> bool:
    """Raises unless a run can be saved there without harm to any file that is not a run's.

    Returns whether the folder holds files of format 1, which a save then has to remove.
    """
    nearest = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(
            errno.ENOTDIR, "a run is a folder, and this is a file", str(nearest)
        )
    require_writable(nearest)
    if (file := _open(folder / RUN_FILE)) and not format2.is_run(file):
        cause = "this file is not a run: move it, or save elsewhere"
        raise FileExistsError(errno.EEXIST, cause, str(file.path))
    try:
        # Only a run that loads whole shows that the files of these names are all its own.
        old = _read_by_output_tokens(folder, lambda: format1.read_folder(folder, _NO_OPTIONS))
    except FormatError as error:
        cause = (
            "this file is not part of a run that loads, so it and those beside it may be your "
            f"own: move them, or save elsewhere ({error})"
        )
        raise FileExistsError(errno.EEXIST, cause, str(folder / format1.OUTPUT_TOKENS)) from None
    return old is not None


def replaces(folder: Path, source: Path) -> bool:
    """Whether saving a run into `folder` would replace `source`, a file or a folder."""
    names = (RUN_FILE, *(format1.FILES if (folder / format1.OUTPUT_TOKENS).exists() else ()))
    replaced = (folder, *(folder / name for name in names))
    return any(path.exists() and path.samefile(source) for path in replaced)
