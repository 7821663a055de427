"""A run of format 2 against the safetensors library.

An input is the run's description, then an array for each tensor. One that begins with anything but
a brace is the file itself.
"""

import io
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy

from fuzz import npy_file, runs
from fuzz.oracle import assert_same, by_peer, or_refusal
from tenspan import testing as tt

_TENSORS = {
    "prompt_lengths": np.array([2, 1], "i1"),
    "prompt_tokens": np.array([1, 2, 2], "i1"),
    "output_lengths": np.array([[2, 1], [-1, 1]], "i1"),
    "output_tokens": np.array([1, 2, 3, 3], "i1"),
    "cum_log_probs": np.full((2, 2), -2, "f2"),
    "log_probs": np.full(4, -1, "f2"),
    "logits": np.eye(4, dtype="f2")[[1, 2, 3, 3]],
    "context_logits": np.eye(4, dtype="f2")[:3],
}


def seeds() -> Iterator[bytes]:
    description = {
        "format": 2,
        "max_new_tokens": 2,
        "end_id": [3, 0],
        "ignore_eos": False,
        "temperature": 0.0,
        "length_penalty": 1.0,
        "beams_are_copies": False,
        "request_ids": [0, "b"],
        "meta": {"scored": False},
    }
    parts = [json.dumps(description).encode(), *map(npy_file.as_text, _TENSORS.values())]
    yield _as_file(runs.BETWEEN_FILES.join(parts))
    yield from (runs.BETWEEN_FILES.join(parts[:count]) for count in (5, len(parts)))


def _as_file(data: bytes) -> bytes:
    description, *parts = data.split(runs.BETWEEN_FILES)
    arrays = {
        name: np.load(io.BytesIO(npy_file.as_file(part))).copy()
        for name, part in zip(_TENSORS, parts, strict=False)
        if part
    }
    return safetensors.numpy.save(arrays, {"tenspan.run": description.decode()})


def check(data: bytes, folder: Path) -> bool:
    if data.startswith(b"{"):
        data = by_peer(_as_file, data) or b""
    (golden := folder / "format2").mkdir(exist_ok=True)
    (path := golden / "run.safetensors").unlink(missing_ok=True)
    path.write_bytes(data)
    if (run := or_refusal(folder, tt.Run.load, golden)) is None:
        return False
    assert by_peer(safetensors.deserialize, data) is not None, "safetensors refuses this file"
    if arrays := by_peer(safetensors.numpy.load, data):  # NumPy lacks some dtypes
        _compare(run, arrays)
    runs.use(run, folder)
    return True


def _compare(run: tt.Run, arrays: dict[str, np.ndarray]) -> None:
    prompts = list(run.prompts.values())
    assert [len(prompt) for prompt in prompts] == arrays["prompt_lengths"].tolist()
    assert [token for prompt in prompts for token in prompt] == arrays["prompt_tokens"].tolist()
    start = prompt_start = 0
    for request, lengths in zip(run.prompts, arrays["output_lengths"].tolist(), strict=True):
        prompt = slice(prompt_start, prompt_start + len(run.prompts[request]))
        for beam, length in enumerate(lengths):
            assert ((request, beam) in run) == (length >= 0)
            if length < 0:
                continue
            output, new = run[request, beam], slice(start, start + length)
            start, prompt_start = new.stop, prompt.stop
            assert output.tokens == arrays["output_tokens"][new].tolist()
            for name, rows in (("log_probs", new), ("logits", new), ("context_logits", prompt)):
                if name in arrays:
                    assert_same(getattr(output, name), arrays[name][rows])
    assert start == len(arrays["output_tokens"])
