"""One side of a diff, whatever it was given as."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path

from tenspan._core.dtype import DType
from tenspan._core.handle import Handle
from tenspan.interop.intake import operand
from tenspan.io.files import load_named
from tenspan.io.folder import dump_files
from tenspan.io.formats import SUFFIXES
from tenspan.io.mapping import TensorFile
from tenspan.io.names import by_value
from tenspan.io.sharded import checkpoint_in
from tenspan.memory.pools import memory_stats, trim
from tenspan.testing.diffing.inputs import METADATA_KEY, Inputs, is_input
from tenspan.testing.diffing.names import names_tokens
from tenspan.testing.diffing.trace import Trace

MAX_IDLE_BYTES = 32 << 20


class Dump:
    """Named tensors, read one at a time."""

    def __init__(
        self, source: object, role: str, dtype: object, shape: object, allow_pickle: bool = False
    ) -> None:
        self.label = role
        self.path: str | None = None
        self.is_lone = False  # If so, it is one tensor, whose name is only its file's.
        self.unread_files: list[str] = []  # A folder stands for one checkpoint, and not for these.
        self.identity: object = id(source)  # This is equal for one file under any of its names.
        self._last_read: object = None
        if isinstance(source, str | bytes | os.PathLike):
            self.label = self.path = os.fsdecode(source)
            source = file = load_named(
                self.label, dtype=dtype, shape=shape, allow_pickle=allow_pickle
            )
            self.is_lone = len(file) == 1 and file._entry(next(iter(file))).name is None
            self._locate(Path(self.label), allow_pickle)
        elif not isinstance(source, Mapping):
            source, self.is_lone = {"tensor": operand(source)}, True
        self._order_is_guessed = isinstance(source, TensorFile) and source._order_is_guessed
        self._file = source._with_unlisted() if isinstance(source, TensorFile) else None
        self._tensors: Mapping[str, object] = source if self._file is None else self._file
        for name in self._tensors:
            if not isinstance(name, str):
                raise TypeError(f"{role} has the name {name!r}; names must be strings")
        self.names = {name: None for name in self._tensors if not is_input(name)}.keys()

    def _locate(self, path: Path, allow_pickle: bool) -> None:
        files = dump_files(path) if path.is_dir() else []
        read = checkpoint_in(path, allow_pickle) if path.is_dir() and not files else path
        status = read.stat()
        # Two snapshots in a Hugging Face cache can share one index, and have different shards.
        home = read.parent.resolve() if read.suffix == ".json" else None
        self.identity = status.st_dev, status.st_ino, home
        if path.is_dir() and home is None:
            others = sorted({*(path if files else read.parent).glob("[!.]*")} - {read, *files})
            self.unread_files = [each.name for each in others if each.suffix.lower() in SUFFIXES]

    def read(self, name: str) -> Handle:
        if self._file is not None:
            self._make_room(self._file._describe(name))
        t: Handle = operand(self._tensors[name])
        return t

    def describe(self, name: str) -> tuple[tuple[int, ...], DType]:
        """A tensor's shape and dtype, from a file's header if that has them."""
        shape, dtype = ((), None) if self._file is None else self._file._describe(name)
        if dtype is None:
            t = self.read(name)
            return t.shape, t.dtype
        return shape, dtype

    def may_hold_integers(self, name: str) -> bool:
        """A mapping of the user's own may load what is read from it, so there the name decides."""
        if not isinstance(self._tensors, dict | TensorFile | Trace):
            return names_tokens(name)
        return self.describe(name)[1]._category in ("int", "uint", "bool")

    def inputs_of_model(self) -> Inputs | None:
        inputs = self.inputs()
        return inputs if inputs is not None and inputs.whole_calls else None

    def inputs(self) -> Inputs | None:
        """What the model and the models inside it were called with, if the dump remembers it."""
        if self._file is None:
            return self._tensors._inputs or None if isinstance(self._tensors, Trace) else None
        if METADATA_KEY not in self._file.metadata:
            return None
        try:
            inputs = Inputs.restored(self._file.metadata[METADATA_KEY], self.read)
            for call in inputs.calls:
                inputs.arguments(call)  # This raises if the call is damaged.
        except (ValueError, TypeError, LookupError) as error:
            raise ValueError(
                f"{self.label}: the inputs that it remembers are damaged; pass them yourself"
            ) from error
        return inputs

    def _make_room(self, shape_and_dtype: object) -> None:
        """The last tensor's memory serves one like it. Otherwise it would pile up in the cache."""
        if shape_and_dtype != self._last_read:
            self._last_read = shape_and_dtype
            stats = memory_stats("cpu")
            if stats.reserved - stats.used > MAX_IDLE_BYTES:
                trim("cpu")

    def lost_its_order(self) -> bool:
        """Whether the names were sorted on their way into the file."""
        file, names = self._file, list(self.names)
        if file is None or len(names) < 2:
            return False
        if self._order_is_guessed:
            return True
        if names == sorted(names):
            # A converted file keeps the order that it was given, but no model runs h.10 before h.2.
            return file._writer_may_sort or names != sorted(names, key=by_value)
        return file._writer_may_sort and _is_sorted_by_dtype(file)


def _is_sorted_by_dtype(file: TensorFile) -> bool:
    """Whether the order is that of safetensors' own writers: widest dtype first, then by name."""
    by_dtype = itertools.groupby(file, lambda name: file._describe(name)[1])
    runs = [(dtype, list(run)) for dtype, run in by_dtype]
    widths = [dtype.bits for dtype, _ in runs if dtype and dtype._category != "bool"]
    return (
        len(dict(runs)) == len(runs)
        and widths == sorted(widths, reverse=True)
        and all(run == sorted(run) for _, run in runs)
    )
