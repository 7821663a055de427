"""What `torch.save` writes: a pickle, which only torch's `weights_only` loader is given."""

import contextlib
import functools
import pickle
import re
import struct
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tenspan._core.dtype import ALL
from tenspan.io.entry import Contents, Entry, about, checked_shape, reader_of
from tenspan.io.opened import GET_IT_AGAIN, OpenFile, quoted
from tenspan.io.recognise import OLD_TORCH

# Before this, a file could run code in spite of weights_only: CVE-2025-32434 and CVE-2026-24747.
MIN_TORCH = "2.10"
MAX_VALUES = 1_000_000  # A small pickle can nest one list in itself, or in many others.

_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and the extra field.
_DTYPES = {f"torch.{dtype.name}": dtype for dtype in ALL if dtype.bits >= 8}


def is_torch_save(file: OpenFile) -> bool:
    return file.read(0, len(OLD_TORCH)) == OLD_TORCH or any(
        member.filename.endswith("/data.pkl") for member in _members(file)
    )


def open_torch_save(file: OpenFile) -> Entry | Contents:
    found = named_tensors(file, None)
    if not found:
        raise file.bad("it holds no tensor")
    if None in found:
        return found[None]()
    return Contents({str(name): entry for name, entry in found.items()}, {})


def named_tensors(file: OpenFile, prefix: str | None) -> dict[str | None, Callable[[], Entry]]:
    """Every tensor in the file's dicts and lists. One that is alone is named `prefix`."""
    torch = _import_torch(file)
    storages = _plain_storages(file)
    # On the meta device, torch reads no element, and notes where each storage lies in the file.
    tensors = _tensors_in(file, torch, "meta", prefix) if storages else {}
    if tensors and all(_lies_in(t, storages) for t in tensors.values()):
        return {name: functools.partial(_lazy_entry, file, name, t) for name, t in tensors.items()}
    tensors = _tensors_in(file, torch, "cpu", prefix)
    return {name: functools.partial(_loaded_entry, file, name, t) for name, t in tensors.items()}


def _import_torch(file: OpenFile) -> Any:
    remedy = f"pip install 'torch>={MIN_TORCH}'"
    try:
        import torch
    except ImportError as error:
        raise file.bad(f"torch.save wrote it, so it needs torch: {remedy}") from error
    if torch.__version__ < MIN_TORCH:  # It compares as a version, and a prerelease comes earlier.
        raise file.bad(
            f"torch {torch.__version__} lets a pickle run code even with weights_only "
            f"(CVE-2026-24747), so it was not opened; {remedy}"
        )
    return torch


def _members(file: OpenFile) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(file.reopenable) as archive:
            return archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError):
        return []


def _plain_storages(file: OpenFile) -> dict[int, int]:
    """The size of each member by its offset, if all lie in the file as they would in memory."""
    sizes = {}
    for member in _members(file):
        header = file.read(member.header_offset, _LOCAL_HEADER.size)
        if member.compress_type != zipfile.ZIP_STORED or len(header) < _LOCAL_HEADER.size:
            return {}
        offset = member.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
        if member.filename.endswith("/byteorder") and file.read(offset, 1) != b"l":
            return {}
        sizes[offset] = min(member.file_size, file.size - offset)
    return sizes if sys.byteorder == "little" else {}


def _tensors_in(file: OpenFile, torch: Any, device: str, prefix: str | None) -> dict[Any, Any]:
    saved = _unpickle(file, torch, device)
    if isinstance(saved, Mapping) and saved.keys() == {"value", "meta"}:  # SGLang's dumper
        saved = saved["value"]
    if prefix is None and isinstance(saved, list | tuple):
        saved = dict(enumerate(saved))
    tensors: dict[str | None, Any] = {}
    pending = [(prefix, saved)]
    for _ in range(MAX_VALUES):
        if not pending:
            return tensors
        name, value = pending.pop()
        if isinstance(value, torch.Tensor):
            if name in tensors:
                raise file.bad(f"it holds two tensors named {quoted(name)}")
            tensors[name] = value
        pending += reversed(_parts(name, value))
        if len(pending) > MAX_VALUES or len(name or "") > 4096:
            break
    raise file.bad(f"its lists and dicts nest without end, or hold over {MAX_VALUES} values")


def _parts(name: str | None, value: object) -> list[tuple[str | None, object]]:
    """A list's items are named as `Trace.watch` names a module's outputs."""
    if isinstance(value, Mapping):
        return [(f"{name}.{key}" if name else str(key), part) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return [(f"{name}:{place}" if place else name, part) for place, part in enumerate(value)]
    return []


def _unpickle(file: OpenFile, torch: Any, device: str) -> object:
    with _torch_errors(file, device), open(file.reopenable, "rb") as stream:
        return torch.load(stream, map_location=device, weights_only=True, mmap=False)
    return None


@contextlib.contextmanager
def _torch_errors(file: OpenFile, device: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        if device == "meta":
            return  # Some kinds of tensor cannot be made there, so the file is read whole.
        if isinstance(error, pickle.UnpicklingError):
            refused = re.search(r"GLOBAL (\S+)", str(error))
            what = quoted(refused[1]) if refused else "something"
            raise file.bad(
                f"it holds {what} that torch's weights_only loader refuses; save only tensors, "
                "in dicts and lists"
            ) from error
        cause = f"torch cannot load it ({quoted(str(error))}); {GET_IT_AGAIN}"
        raise file.bad(cause) from error


def _obstacle(t: Any) -> str:
    if str(t.dtype) not in _DTYPES or str(t.layout) != "torch.strided" or t.is_nested:
        return f"tenspan has no tensor like this {t.layout} one of {t.dtype}; use torch.load"
    return ""


def _span(t: Any) -> int:
    """The number of elements from its first in the storage to its last."""
    reach = sum((length - 1) * stride for length, stride in zip(t.shape, t.stride(), strict=True))
    return int(reach) + 1 if t.numel() else 0


def _lies_in(t: Any, storages: Mapping[int, int]) -> bool:
    if _obstacle(t) or t.is_neg() or t.is_conj():
        return False
    storage = t.untyped_storage()
    size = storages.get(getattr(storage, "_checkpoint_offset", None) or -1, -1)
    return bool((t.storage_offset() + _span(t)) * t.element_size() <= storage.nbytes() == size)


def _lazy_entry(file: OpenFile, name: str | None, t: Any) -> Entry:
    import torch

    shape, dtype = checked_shape(list(t.shape), file, name), _DTYPES[str(t.dtype)]
    offset = t.untyped_storage()._checkpoint_offset + t.storage_offset() * t.element_size()
    if t.is_contiguous():
        return Entry(file, shape, dtype, offset, name)

    def gathered() -> Iterator[Any]:
        span = torch.empty(_span(t) * t.element_size(), dtype=torch.uint8, device="cpu")
        file.read_into(offset, memoryview(span.numpy()))
        yield _as_bytes(span.view(t.dtype).as_strided(shape, t.stride()))

    return Entry(file, shape, dtype, None, name, start_reading=lambda: reader_of(gathered()))


def _loaded_entry(file: OpenFile, name: str | None, t: Any) -> Entry:
    if obstacle := "it was saved from the meta device, without values" * t.is_meta or _obstacle(t):
        raise file.bad(about(name, obstacle))
    shape, dtype = checked_shape(list(t.shape), file, name), _DTYPES[str(t.dtype)]
    return Entry(file, shape, dtype, None, name, start_reading=lambda: reader_of([_as_bytes(t)]))


def _as_bytes(t: Any) -> Any:
    import torch

    packed = torch.empty(t.numel(), dtype=t.dtype, device="cpu")
    packed.view(t.shape).copy_(t.detach())
    return packed.view(torch.uint8).numpy()
