"""Checkpoints as Hugging Face lays them out: an index, and the safetensors shards that it names."""

import functools
import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePath

from tenspan.io.entry import Contents, Entry
from tenspan.io.json_objects import read_object
from tenspan.io.opened import OpenFile, bad_file, quoted
from tenspan.io.recognise import ALLOW_PICKLE
from tenspan.io.safetensors import open_safetensors
from tenspan.io.torch_save import open_torch_save

_INDEX = ".safetensors.index.json"
_VARIANT_INDEX = re.compile(r"\.safetensors\.index\.[^.]+\.json$", re.IGNORECASE)  # such as fp16
_SHARD = re.compile(r"-\d+-of-0*(?!1\.)[1-9]\d*\.safetensors$", re.IGNORECASE)


def checkpoint_in(folder: Path, allow_pickle: bool = False) -> Path:
    """The index in a folder, or else its one safetensors file."""
    # Hidden files are unfinished saves, or macOS's notes on the others.
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    if has_two_saves(names):
        raise bad_file(folder, f"it holds both model.safetensors and model{_INDEX}; name one")
    for suffix in (_INDEX, ".safetensors"):
        found = [name for name in names if name.lower().endswith(suffix)]
        if f"model{suffix}" in found:
            found = [f"model{suffix}"]
        if found and _SHARD.search(shard := found[0]):
            found = list(filter(_VARIANT_INDEX.search, names))
            if not found:
                raise bad_file(folder, f"it has the shard {quoted(shard)} but no *{_INDEX}")
        if len(found) > 1:
            raise bad_file(folder, f"it holds several checkpoints, {quoted(found)}; name one")
        if found:
            if not (folder / found[0]).exists():
                raise bad_file(folder, f"{quoted(found[0])} is a broken link; download it again")
            return folder / found[0]
    if (folder / "snapshots").is_dir():
        return checkpoint_in(_snapshot_in(folder), allow_pickle)
    for name in ("pytorch_model.bin.index.json", "pytorch_model.bin"):
        if name in names:
            if not allow_pickle:
                raise bad_file(folder, f"its checkpoint is a pickle: {ALLOW_PICKLE}")
            return folder / name
    raise bad_file(folder, f"the folder has no *{_INDEX} and no *.safetensors; name a file in it")


def has_two_saves(names: Collection[str]) -> bool:
    """Whether a folder's files are a whole model and a sharded one, of which one is out of date."""
    has_shard = any(name.startswith("model-") and _SHARD.search(name) for name in names)
    return has_shard and {f"model{_INDEX}", "model.safetensors"} <= set(names)


def _snapshot_in(repository: Path) -> Path:
    """The main revision of a model in a Hugging Face cache, or its only one."""
    revisions = sorted(os.listdir(repository / "snapshots"))
    main = repository / "refs" / "main"
    revision = os.fsdecode(OpenFile(main).read(0, 255).strip()) if main.is_file() else None
    if revision is not None and revision in revisions:
        revisions = [revision]
    if len(revisions) != 1:
        raise bad_file(repository, f"it holds the snapshots {quoted(revisions)}; name one")
    return repository / "snapshots" / revisions[0]


def open_sharded(index: OpenFile, allow_pickle: bool = False) -> Contents:
    """Opens every shard now, so that a missing or broken one is found at once."""
    fields = read_object(index, "index")
    homes, metadata = fields.get("weight_map"), fields.get("metadata")
    if not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise index.bad("it is not a checkpoint's index: it has no weight_map of names to files")
    shards = {
        home: _open_shard(index, home, allow_pickle) for home in dict.fromkeys(homes.values())
    }
    unlisted = functools.partial(_unlisted, index.path, homes, shards)
    contents = Contents({}, {}, writer_may_sort=True, unlisted=unlisted)
    for name, home in homes.items():
        if name not in shards[home].entries:
            raise index.bad(f"it puts {quoted(name)} in the shard {quoted(home)}, which lacks it")
        contents.entries[name] = shards[home].entries[name]
    for shard in shards.values():
        contents.metadata.update(shard.metadata)
    contents.metadata.update(metadata if isinstance(metadata, dict) else {})
    return contents


def _unlisted(
    index: Path, homes: Mapping[str, str], shards: Mapping[str, Contents]
) -> dict[str, Callable[[], Entry]]:
    """The tensors that the index omits. It may omit a whole shard of a numbered series."""
    series = {_series_of(name) for name in shards if _SHARD.search(name)}
    omitted = [
        open_safetensors(OpenFile(index.parent / name))
        for name in sorted(os.listdir(index.parent))
        if name not in shards and _SHARD.search(name) and _series_of(name) in series
    ]
    return {
        name: entry
        for shard in (*shards.values(), *omitted)
        for name, entry in shard.entries.items()
        if name not in homes
    }


def _series_of(shard: str) -> str:
    return re.sub(r"-\d+-of-", "-of-", shard)


def _open_shard(index: OpenFile, name: str, allow_pickle: bool) -> Contents:
    # Judged by the name alone: in a Hugging Face cache, every shard links out of its folder.
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise index.bad(f"the shard name {quoted(name)} leaves the folder")
    path = index.path.parent / name
    if not os.path.isfile(path):
        raise index.bad(f"the shard {quoted(name)} is missing; download it into the same folder")
    if path.suffix.lower() not in (".bin", ".pt", ".pth"):
        return open_safetensors(OpenFile(path))
    if not allow_pickle:
        raise index.bad(f"the shard {quoted(name)} is a pickle: {ALLOW_PICKLE}")
    shard = open_torch_save(OpenFile(path))
    return shard if isinstance(shard, Contents) else Contents({}, {})
