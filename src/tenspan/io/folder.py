"""A dump that is a folder of `.npy` or `.pt` files, as engines' own tools write them."""

import collections
import functools
import itertools
import math
import re
from collections.abc import Callable
from pathlib import Path

from tenspan._core.dtype import DType
from tenspan.io import npy, torch_save
from tenspan.io.entry import Contents, Entry
from tenspan.io.names import by_value, numbered
from tenspan.io.opened import OpenFile, bad_file, quoted
from tenspan.io.recognise import ALLOW_PICKLE, refuse_known_contents

_SUFFIXES = (".npy", ".pt", ".pth")
_CHECKPOINT = re.compile(r"(?i).*\.safetensors(\.index\..*json)?|pytorch_model.*|snapshots")
_COUNTED = re.compile(r"(\d+)[-_. ](.+)")  # such as 003_attn
_SGLANG_PASS = re.compile(r"Pass\d+")
_SGLANG_TAGS = re.compile(r"(?=.*\bname=|.*___name=).*(?:^|___)dump_index=\d+(?:___.*)?")
_SGLANG_COUNTERS = ("name", "rank", "step", "forward_pass_id", "dump_index")
_TRTLLM = re.compile(r"((?:\d+\.[^-]+-)+)(input|output)\..+")  # 1.Model-2.Layer-input.x

# Each file with the name of what it holds, in order. Without a name, its own keys are the names.
Named = list[tuple[Path, str | None]]


def dump_files(folder: Path) -> list[Path]:
    """None if the folder holds a checkpoint. Hidden files are unfinished saves or macOS's notes."""
    paths = [path for path in folder.iterdir() if not path.name.startswith(".")]
    if any(_CHECKPOINT.fullmatch(path.name) for path in paths):
        return []
    files = (path for path in paths if path.suffix.lower() in _SUFFIXES and not path.is_dir())
    return sorted(files, key=lambda path: by_value(path.stem))


def open_folder(files: list[Path], dtype: DType | None, allow_pickle: bool) -> Contents:
    """There may be more files than a process can hold open, so each is opened when it is read."""
    folder = files[0].parent
    for first, second in itertools.pairwise(files):
        if first.stem == second.stem:
            raise bad_file(folder, f"it holds both {quoted(first.name)} and {quoted(second.name)}")

    @functools.lru_cache(1)
    def opened(path: Path, name: str | None) -> dict[str | None, Callable[[], Entry]]:
        file = OpenFile(path)
        if not torch_save.is_torch_save(file):
            refuse_known_contents(file)
            raise file.bad("torch.save did not write it, or it is truncated")
        return torch_save.named_tensors(file, name)

    def pickled(path: Path, name: str | None, key: str | None) -> Entry:
        if key not in opened(path, name):
            raise bad_file(path, "it was overwritten after the folder was opened; load it again")
        return opened(path, name)[key]()

    named = _by_tool(files) or _by_counter(files) or _by_time(files)
    entries: dict[str, Callable[[], Entry]] = {}
    uses: collections.Counter[str] = collections.Counter()
    for path, name in named or [(path, path.stem) for path in files]:
        found: dict[str | None, Callable[[], Entry]]
        if path.suffix.lower() == ".npy":
            found = {name: functools.partial(_array, path, dtype)}
        elif allow_pickle:
            found = {key: functools.partial(pickled, path, name, key) for key in opened(path, name)}
        else:
            raise bad_file(folder, f"{quoted(path.name)} is a pickle: {ALLOW_PICKLE}")
        for key, entry in found.items():
            key = key or path.stem
            uses[key] += 1
            if entries.setdefault(numbered(key, uses[key]), entry) is not entry:
                raise bad_file(folder, f"it holds two tensors named {quoted(key)}")
    return Contents(entries, {}, order_is_guessed=not named)


def _array(path: Path, dtype: DType | None) -> Entry:
    return npy.open_npy(OpenFile(path), dtype)


def _by_tool(files: list[Path]) -> Named:
    """SGLang and TensorRT-LLM put the order of execution in their files' names."""
    if all(_SGLANG_PASS.fullmatch(path.stem) for path in files):
        return [(path, None) for path in files]
    if all(_SGLANG_TAGS.fullmatch(path.stem) for path in files):
        return _by_sglang_tags(files)
    calls = {path: found for path in files if (found := _TRTLLM.fullmatch(path.stem))}
    if len(calls) < len(files):
        return []

    def place(path: Path) -> tuple[list[float], int]:
        """A module's inputs come before the modules that it calls, and its outputs after them."""
        modules, side = calls[path].groups()
        numbers = [int(module.partition(".")[0]) for module in modules.split("-")[:-1]]
        return [*numbers, -1 if side == "input" else math.inf], path.stat().st_mtime_ns

    return [(path, path.stem) for path in sorted(files, key=place)]


def _by_sglang_tags(files: list[Path]) -> Named:
    tags = {path: dict(tag.partition("=")[::2] for tag in path.stem.split("___")) for path in files}
    has_ranks = len({each.get("rank") for each in tags.values()}) > 1

    def name_of(path: Path) -> str:
        name = tags[path].get("name", path.stem)
        if name.startswith("non_intrusive__"):  # Its hooks give a module's name, with its layer.
            name = name.removeprefix("non_intrusive__")
            name = re.sub(r"\.output\.(\d+)$", r":\1", re.sub(r"\.output(\.0)?$", "", name))
        else:
            name += "".join(f".{k}.{v}" for k, v in tags[path].items() if k not in _SGLANG_COUNTERS)
        return f"rank{tags[path].get('rank')}.{name}" if has_ranks else name

    ordered = sorted(files, key=lambda path: by_value(tags[path]["dump_index"]))
    return [(path, name_of(path)) for path in ordered]


def _by_counter(files: list[Path]) -> Named:
    """A leading number gives the order. It is dropped if the names differ without it."""
    parts = [found.groups() for path in files if (found := _COUNTED.fullmatch(path.stem))]
    if len(files) < 2 or len({int(number) for number, _ in parts}) < len(files):
        return []
    names = [name for _, name in parts]
    if len(set(names)) < len(names):
        names = [path.stem for path in files]
    return list(zip(files, names, strict=True))


def _by_time(files: list[Path]) -> Named:
    """The order of writing, if it is not that of a copy: each series of layers counts upwards."""
    times = {path: path.stat().st_mtime_ns for path in files}
    ordered = sorted(files, key=times.__getitem__)
    series = collections.defaultdict(list)
    for path in ordered:
        series[re.sub(r"\d+", "0", path.stem)].append(path.stem)
    is_original = (
        len(set(times.values())) == len(files)
        and ordered != sorted(files)
        and any(len(stems) > 2 for stems in series.values())
        and all(stems == sorted(stems, key=by_value) for stems in series.values())
    )
    return [(path, path.stem) for path in ordered] if is_original else []
