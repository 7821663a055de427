"""One side of a diff, whatever it was given as."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping

from tenspan._core.handle import Handle
from tenspan.interop.intake import operand
from tenspan.io.load import load_named
from tenspan.io.mapping import TensorFile
from tenspan.memory.pools import memory_stats, trim

MOST_IDLE_BYTES = 32 << 20


class Dump:
    """Named tensors, read one at a time."""

    def __init__(self, source: object, role: str, dtype: object, shape: object) -> None:
        self.label = role
        self.is_lone = False  # one tensor, whose name is only that of its file
        self._last_read: object = None
        self._tensors: Mapping[str, object]
        if isinstance(source, str | os.PathLike):
            self.label = os.fsdecode(source)
            self._tensors = file = load_named(source, dtype=dtype, shape=shape)
            self.is_lone = len(file) == 1 and file._entry(next(iter(file))).name is None
        elif isinstance(source, Mapping):
            self._tensors = source
        else:
            self._tensors, self.is_lone = {"tensor": operand(source)}, True
        self.names = dict.fromkeys(self._tensors).keys()
        for name in self.names:
            if not isinstance(name, str):
                raise TypeError(f"{role} has the name {name!r}; names must be strings")

    def read(self, name: str) -> Handle:
        if isinstance(self._tensors, TensorFile):
            self._make_room(self._tensors._describe(name))
        t: Handle = operand(self._tensors[name])
        return t

    def _make_room(self, shape_and_dtype: object) -> None:
        """The last tensor's memory serves one like it. Otherwise it would pile up in the cache."""
        if shape_and_dtype != self._last_read:
            self._last_read = shape_and_dtype
            stats = memory_stats("cpu")
            if stats.reserved - stats.used > MOST_IDLE_BYTES:
                trim("cpu")

    def lost_its_order(self) -> bool:
        """Whether the names are sorted in a way that no model runs in, as `h.10` before `h.2`.

        A checkpoint's index sorts by name, and safetensors' own writers by dtype, then name.
        """
        file = self._tensors
        if not isinstance(file, TensorFile):
            return False
        runs = [list(self.names)]
        if runs[0] != sorted(self.names) and file._path.suffix.lower() != ".npz":
            dtypes = {name: file._describe(name)[1] for name in self.names}
            runs = [list(run) for _, run in itertools.groupby(self.names, dtypes.get)]
            if len(runs) > len(set(dtypes.values())):
                return False
        is_sorted = all(run == sorted(run) for run in runs)
        return is_sorted and any(run != likely_order(run) for run in runs)


def likely_order(names: Iterable[str]) -> list[str]:
    """Numbers by their value, and a module after its parts."""

    def key(name: str) -> str:
        padded = re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name)
        return padded + "/"  # the character after ".", which starts the name of a part

    return sorted(names, key=key)
