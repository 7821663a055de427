"""`tenspan show`."""

import fnmatch
import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.cells import cell_len
from rich.console import Console
from rich.progress import track

from tenspan._core.errors import FormatError
from tenspan.cli import options
from tenspan.cli.failures import bad_input_exits
from tenspan.io.files import load_named
from tenspan.io.formats import ANY_FORMAT
from tenspan.io.mapping import TensorFile
from tenspan.io.opened import quoted
from tenspan.ops.comparison.result import strict_json
from tenspan.ops.pieces import pieces
from tenspan.tensor import Tensor
from tenspan.testing.text import printable

_PIECE_ELEMENTS = 1 << 20
_LABELS = ("name", "shape", "dtype")
_STATISTICS = ("min", "max", "nan_count", "inf_count")
_HEADINGS = [*_LABELS, "min", "max", "NaN", "inf"]


def show(
    file: Annotated[Path, typer.Argument(help=f"A {ANY_FORMAT} file, a checkpoint or a raw dump.")],
    name: Annotated[
        str | None, typer.Argument(help="One tensor, whose values are printed too, or a glob.")
    ] = None,
    dtype: options.DType = None,
    shape: options.Shape = None,
    allow_pickle: options.AllowPickle = False,
    as_json: options.AsJson = False,
) -> None:
    """List a file's tensors, with their shapes, dtypes, finite ranges and NaN counts."""
    with bad_input_exits():
        tensors = load_named(
            file, dtype=dtype, shape=options.parse_shape(shape), allow_pickle=allow_pickle
        )
        names = _chosen(tensors, name, file)
        console = Console(stderr=True)
        quiet = not console.is_terminal
        progress = track(names, "reading", console=console, transient=True, disable=quiet)
        rows = [_row(tensors, each) for each in progress]
        errors = [row["error"] for row in rows if row["error"]]
        if errors and len(rows) == 1:
            raise FormatError(errors[0])
        if as_json:
            print(
                json.dumps(strict_json({"metadata": tensors.metadata, "tensors": rows}), indent=2)
            )
        else:
            _print_table(rows)
            _print_extras(tensors, name)
        if errors:
            more = f" ({len(errors) - 1} more could not be read)" if errors[1:] else ""
            raise FormatError(errors[0] + more)


def _chosen(tensors: TensorFile, name: str | None, file: Path) -> list[str]:
    if name is None:
        return list(tensors)
    if found := [name] if name in tensors else fnmatch.filter(tensors, name):
        return found
    raise KeyError(f"{file} has no tensor {name!r}; it has {quoted(list(tensors))}")


def _row(tensors: TensorFile, name: str) -> dict[str, Any]:
    """A tensor that cannot be read does not hide the others."""
    row: dict[str, Any] = dict.fromkeys((*_LABELS, *_STATISTICS, "error")) | {"name": name}
    try:
        shape, dtype = tensors._describe(name)
        row |= {"shape": shape, "dtype": dtype and dtype.name}
        row |= _statistics(tensors[name])
    except FormatError as error:
        row["error"] = str(error)
    return row


def _statistics(t: Tensor) -> dict[str, Any]:
    """The range is of the finite values, and of the magnitudes of complex ones."""
    extremes, nans, infinities = [], 0, 0
    for _, key in pieces(t.shape, _PIECE_ELEMENTS):
        values = _computable(t._select(key))
        piece_range = _min_and_max(values)
        if not np.isfinite(piece_range).all():
            finite = values[np.isfinite(values)]
            piece_nans = int(np.count_nonzero(np.isnan(values)))
            nans += piece_nans
            infinities += values.size - finite.size - piece_nans
            piece_range = _min_and_max(finite)
        extremes += piece_range
    statistics = (min(extremes, default=None), max(extremes, default=None), nans, infinities)
    return dict(zip(_STATISTICS, statistics, strict=True))


def _computable(t: Tensor) -> np.ndarray:
    """The exact values, flat, in a type that NumPy reduces quickly."""
    if t.dtype._category == "float" and t.dtype.bits < 32:
        t = t.astype("float32")
    elif t.dtype._category == "bool" or t.dtype.bits == 4:
        t = t.astype("int8")
    values: np.ndarray = t.to_numpy().reshape(-1)
    return values


def _min_and_max(values: np.ndarray) -> list[Any]:
    if values.dtype.kind == "c":
        values = np.abs(values.astype(np.complex128))
    return [values.min().item(), values.max().item()] if values.size else []


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.6g}" if isinstance(value, float) else printable(str(value))


def _print_table(rows: list[dict[str, Any]]) -> None:
    """One line a tensor, however narrow the terminal, so that names stay whole for `grep`."""
    lines = [_HEADINGS, *([_cell(row[key]) for key in (*_LABELS, *_STATISTICS)] for row in rows)]
    # One very long name would otherwise pad every line to its length.
    widths = [min(max(map(cell_len, column)), 100) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for column, (text, width) in enumerate(zip(line, widths, strict=True)):
            padding = " " * (width - cell_len(text))
            cells.append(text + padding if column < len(_LABELS) else padding + text)
        print("  ".join(cells))


def _print_extras(tensors: TensorFile, name: str | None) -> None:
    if name is not None and name in tensors:
        print(f"\n{tensors[name]!r}")
    elif name is None and tensors.metadata:
        print("\nmetadata")
        for key, value in tensors.metadata.items():
            print(f"  {printable(key)}: {quoted(value)}")
