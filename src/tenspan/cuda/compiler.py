"""Compiling the CUDA kernels on first use, and keeping them in memory and on disk."""

import contextlib
import hashlib
import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from tenspan._core.driver import driver_version, on_gpu
from tenspan._core.errors import DeviceError
from tenspan.cuda.devices import properties
from tenspan.cuda.extra import REMEDY, call, require

_INCLUDE = re.compile(r'#include "(.+)"')
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Without the second, a * b + c would round differently here and on the CPU.
_OPTIONS = ("--std=c++17", "--fmad=false")
_COMPILER_STACK_BYTES = 8 << 20
_OLDEST_ARCH = 70  # The kernels use __grid_constant__.
# While NVRTC 13 is installed, even the CUDA 12 bindings load it.
_USE_CUDA_12 = "uninstall nvidia-cuda-nvrtc, and install tenspan[cu12]"


class Variant(NamedTuple):
    """One build of `<name>.cu` in `package`, whose entry point is also called `name`."""

    package: str
    name: str
    macros: tuple[tuple[str, int], ...] = ()


_lock = threading.Lock()
_loaded: dict[tuple[Variant, int], int] = {}


def load(variant: Variant, gpu: int) -> int:
    """The address of the variant's CUfunction on that GPU, valid until the process ends."""
    key = (variant, gpu)
    if key not in _loaded:
        with _lock:
            if key not in _loaded:
                _loaded[key] = _load(variant, gpu)
    return _loaded[key]


def cubin(variant: Variant, arch: str) -> bytes:
    """Machine code for an architecture such as "90". It needs NVRTC, but no GPU."""
    entry = _Entry(variant, arch)
    if binary := entry.read():
        return binary
    binary = _on_a_full_stack(entry.compile)
    entry.write(binary)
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


def why_unsupported(arch: str) -> str | None:
    """What keeps the installed NVRTC from building for this architecture, with the remedy."""
    if int(arch) < _OLDEST_ARCH:
        return f"tenspan computes only on GPUs from sm_{_OLDEST_ARCH} (V100) on"
    try:
        major, minor = _nvrtc("Version")
        (known,) = _nvrtc("GetSupportedArchs")
    except DeviceError as error:  # The bindings are missing.
        return str(error)
    except RuntimeError as error:  # The library is missing.
        return f"NVRTC cannot be loaded ({error}); {REMEDY}"
    driver_major = (driver_version() or 0) // 1000
    if 0 < driver_major < major:
        return f"a CUDA {driver_major} driver cannot run NVRTC {major}'s code; {_USE_CUDA_12}"
    if int(arch) in known:
        return None
    if int(arch) < min(known):
        return f"NVRTC {major} has dropped sm_{arch}; {_USE_CUDA_12}, whatever the driver"
    if major > 12:
        remedy = "upgrade nvidia-cuda-nvrtc"
    else:
        remedy = "install tenspan[cu13]" if driver_major > 12 else "upgrade nvidia-cuda-nvrtc-cu12"
    return f"NVRTC {major}.{minor} is too old for sm_{arch}; {remedy}"


def _load(variant: Variant, gpu: int) -> int:
    arch = properties(gpu).arch
    binary = cubin(variant, arch)
    with on_gpu(gpu):
        try:
            library = call("cuLibraryLoadData", binary, None, None, 0, None, None, 0)
            kernel = call("cuLibraryGetKernel", library, variant.name.encode())
            # This loads it now, not at its first launch, which may be in a capture.
            return int(call("cuKernelGetFunction", kernel))
        except DeviceError as error:
            _Entry(variant, arch).discard()  # or it would outlast the NVRTC that is at fault
            raise DeviceError(
                f"cannot load the {variant.name} kernel ({error}); {REMEDY}"
            ) from error


class _Entry:
    """A build and its file in the cache. Reading it does not load NVRTC, which is slow to load."""

    def __init__(self, variant: Variant, arch: str) -> None:
        self._name, self._arch = variant.name, arch
        self._code = source(variant).encode()
        self._options = [option.encode() for option in (f"--gpu-architecture=sm_{arch}", *_OPTIONS)]
        # Machines can share a cache, and an older driver may refuse what a newer one loaded.
        recipe = b"\0".join([self._code, *self._options, b"%d" % (driver_version() or 0)])
        self._file_name = f"{variant.name}-{hashlib.sha256(recipe).hexdigest()}"

    def compile(self) -> bytes:
        failure = f"cannot compile the {self._name} kernel for sm_{self._arch}"
        if reason := why_unsupported(self._arch):
            raise DeviceError(f"{failure}: {reason}")
        try:
            return _run_nvrtc(self._code, self._options)
        except RuntimeError as error:
            raise DeviceError(f"{failure}: {error}") from error

    def read(self) -> bytes | None:
        with _cache_may_fail():
            stored = (cache_folder() / self._file_name).read_bytes()
            # The driver takes a cubin without its length, so a damaged one could crash the process.
            checksum, binary = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if hashlib.sha256(binary).digest() == checksum:
                return binary
        return None

    def write(self, binary: bytes) -> None:
        """In one step, since another process may be reading or writing the same entry."""
        with _cache_may_fail():
            folder = cache_folder()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            partial = folder / f".{os.urandom(8).hex()}.partial"
            try:
                partial.write_bytes(hashlib.sha256(binary).digest() + binary)
                partial.replace(folder / self._file_name)
            finally:
                partial.unlink(missing_ok=True)

    def discard(self) -> None:
        with _cache_may_fail():
            (cache_folder() / self._file_name).unlink()


def _cache_may_fail() -> contextlib.suppress:
    return contextlib.suppress(OSError, RuntimeError)  # RuntimeError: the user has no home folder


def _nvrtc(name: str, *arguments: object) -> list[Any]:
    """The results of `nvrtc<name>`."""
    status, *results = getattr(require("cuda.bindings.nvrtc"), f"nvrtc{name}")(*arguments)
    if status:
        raise RuntimeError(status.name)
    return list(results)


def _on_a_full_stack(compile: Callable[[], bytes]) -> bytes:
    """Loading or running NVRTC crashes on a stack of 64 KiB, which a caller's thread may have."""
    if threading.current_thread() is threading.main_thread():
        return compile()
    with ThreadPoolExecutor(1) as executor:
        usual = threading.stack_size(_COMPILER_STACK_BYTES)
        try:
            compiling = executor.submit(compile)
        finally:
            threading.stack_size(usual)
    return compiling.result()


def _run_nvrtc(code: bytes, options: list[bytes]) -> bytes:
    def output(kind: str) -> bytes:
        buffer = bytearray(*_nvrtc(f"Get{kind}Size", program))
        _nvrtc(f"Get{kind}", program, buffer)
        return bytes(buffer)

    (program,) = _nvrtc("CreateProgram", code, b"kernel.cu", 0, [], [])
    try:
        _nvrtc("CompileProgram", program, len(options), options)
    except RuntimeError as error:
        log = output("ProgramLog").rstrip(b"\0").decode(errors="replace")
        raise RuntimeError(f"{error}\n{log}") from None
    else:
        return output("CUBIN")
    finally:
        _nvrtc("DestroyProgram", program)
