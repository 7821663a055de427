"""What the targets for runs share. An input is several files, whose names are fixed."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fuzz import npy_file
from tenspan import testing as tt

BETWEEN_FILES = b"\n-----\n"
VALUES = ("log_probs", "cum_log_probs", "logits_context", "logits_generation")


def sample_arrays(beams: int) -> list[bytes]:
    """The prompts, the outputs and VALUES, for two requests with two new tokens each."""
    prompts = np.array([[1, 2], [2, 0]], "i1")
    outputs = np.array([[[1, 2, 1, 2], [1, 2, 2, 1]], [[2, 1, 3, 3], [2, 2, 1, 0]]], "i1")
    logits = np.eye(4, dtype="f2")
    arrays = [
        prompts,
        outputs[:, :beams].reshape(-1, 4),
        np.full((2, beams, 4), -1, "f2"),
        np.full((2, beams), -2, "f2"),
        logits[:3],
        logits[[[[1, 2]] * beams, [[1, 3]] * beams]],
    ]
    return [npy_file.as_text(array) for array in arrays]


def lay_out(data: bytes, paths: Sequence[Path]) -> None:
    """An empty part is a missing file."""
    parts = data.split(BETWEEN_FILES) + [b""] * len(paths)
    for path, part in zip(paths, parts, strict=False):
        path.unlink(missing_ok=True)
        if part:
            path.write_bytes(npy_file.as_file(part) if path.suffix == ".npy" else part)


def _is_unstorable(run: tt.Run) -> bool:
    ids: list[int] = []
    for tokens in (*run.prompts.values(), *(run[key].tokens for key in run)):
        ids += tokens
    meta = json.dumps(run.meta)
    return any(not -(2**63) <= n < 2**63 for n in ids) or "NaN" in meta or "Infinity" in meta


def use(run: tt.Run, folder: Path) -> None:
    """A run that loads can be verified, reported and saved, and comes back the same."""
    report = tt.verify(run, run, "differs" if run.temperature else "bf16")
    json.dumps(report.to_dict(), allow_nan=False)
    str(report).encode()
    if report:
        assert any(run[key].tokens for key in run), "a check of nothing passed"
    shutil.rmtree(folder / "saved", ignore_errors=True)
    try:
        run.save(folder / "saved")
    except ValueError:
        assert not report or _is_unstorable(run)
        return
    again = tt.Run.load(folder / "saved")
    assert (again.prompts, list(again)) == (run.prompts, list(run))
    assert all(again[key].tokens == run[key].tokens for key in run)
