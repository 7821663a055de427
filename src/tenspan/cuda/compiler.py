"""Compiling the CUDA kernels on first use, and keeping them in memory and on disk."""

import contextlib
import hashlib
import os
import re
import threading
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from tenspan._core.driver import on_gpu
from tenspan._core.errors import DeviceError
from tenspan.cuda.devices import properties
from tenspan.cuda.extra import REMEDY, call, require

_INCLUDE = re.compile(r'#include "(.+)"')
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class Variant(NamedTuple):
    """One build of `<name>.cu` in `package`, whose entry point is also called `name`."""

    package: str
    name: str
    macros: tuple[tuple[str, int], ...] = ()


_lock = threading.Lock()
# Each address beside its cuda.core kernel, which unloads the code when it is dropped.
_loaded: dict[tuple[Variant, int], tuple[int, object]] = {}


def load(variant: Variant, gpu: int) -> int:
    """The address of the variant's CUfunction on that GPU, valid until the process ends."""
    key = (variant, gpu)
    if key not in _loaded:
        with _lock:
            if key not in _loaded:
                with on_gpu(gpu):
                    _loaded[key] = _load_cubin(cubin(variant, properties(gpu).arch), variant.name)
    return _loaded[key][0]


def cubin(variant: Variant, arch: str) -> bytes:
    """Machine code for an architecture such as "90". It needs NVRTC, but no GPU."""
    core = require("cuda.core")
    code = source(variant)
    # Without fma=False, a * b + c would round differently here and on the CPU.
    options = core.ProgramOptions(name=variant.name, arch=f"sm_{arch}", std="c++17", fma=False)
    try:
        key = require("cuda.core.utils").make_program_cache_key(
            code=code, code_type="c++", options=options, target_type="cubin"
        )
        if cached := _read_cache(key):
            return cached
        binary = bytes(core.Program(code, "c++", options).compile("cubin").code)
    except Exception as error:  # cuda.core's exception classes are private
        raise DeviceError(
            f"cannot compile the {variant.name} kernel for sm_{arch}: {error}\n"
            f"If NVRTC is missing or does not know this GPU, {REMEDY}"
        ) from error
    _write_cache(key, binary)
    return binary


def source(variant: Variant) -> str:
    """The variant as one text, since NVRTC finds no files: its macros, then each file once."""
    folder = resources.files(variant.package)
    lines = [f"#define {name} {value:d}" for name, value in variant.macros]
    included = set()

    def include(file: str) -> None:
        included.add(file)
        lines.append(f'#line 1 "{file}"')
        for number, line in enumerate((folder / file).read_text("utf-8").splitlines(), 1):
            if match := _INCLUDE.match(line):
                if match[1] not in included:
                    include(match[1])
                line = f'#line {number + 1} "{file}"'
            lines.append(line)

    include(f"{variant.name}.cu")
    return "\n".join(lines) + "\n"


def cache_folder() -> Path:
    """Where compiled kernels are kept. Deleting it only costs time."""
    if folder := os.environ.get("TENSPAN_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tenspan"


def _load_cubin(binary: bytes, name: str) -> tuple[int, object]:
    core = require("cuda.core")
    try:
        kernel = core.ObjectCode.from_cubin(binary).get_kernel(name)
    except Exception as error:
        raise DeviceError(f"cannot load the {name} kernel ({error}); {REMEDY}") from error
    # Asking for the function loads it now, not at its first launch, which may be in a capture.
    return int(call("cuKernelGetFunction", kernel.handle)), kernel


def _open_cache() -> Any:
    return require("cuda.core.utils").FileStreamProgramCache(cache_folder())


def _read_cache(key: bytes) -> bytes | None:
    try:
        entry: bytes = _open_cache()[key]
    except (KeyError, OSError, RuntimeError):  # RuntimeError: the user has no home folder
        return None
    # The driver takes a cubin without its length, so a damaged one could crash the process.
    checksum, binary = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return binary if hashlib.sha256(binary).digest() == checksum else None


def _write_cache(key: bytes, binary: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        _open_cache()[key] = hashlib.sha256(binary).digest() + binary
