"""A folder of format 1, `meta.json` and the arrays, against json and NumPy."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fuzz import runs
from fuzz.oracle import assert_same, or_refusal
from tenspan import testing as tt

_ARRAYS = ("input_tokens", "output_tokens", *runs.VALUES)


def seeds() -> Iterator[bytes]:
    for lengths in ([[2], [2]], [[2, 2], [2, None]]):
        meta = {
            "format": 1,
            "max_new_tokens": 2,
            "end_id": 3,
            "pad_id": 0,
            "scored": False,
            "temperature": 0.0,
            "top_k": 0,
            "top_p": 1.0,
            "beam_width": len(lengths[0]),
            "request_ids": [0, "b"],
            "input_lengths": [2, 1],
            "output_lengths": lengths,
            "model": "toy",
        }
        files = [json.dumps(meta).encode(), *runs.sample_arrays(len(lengths[0]))]
        yield from (runs.BETWEEN_FILES.join(files[:count]) for count in (3, len(files)))


def check(data: bytes, folder: Path) -> bool:
    (golden := folder / "golden").mkdir(exist_ok=True)
    paths = {name: golden / f"{name}.npy" for name in _ARRAYS}
    runs.lay_out(data, [golden / "meta.json", *paths.values()])
    if (run := or_refusal(folder, tt.Run.load, golden)) is None:
        return False
    meta = json.loads((golden / "meta.json").read_bytes())
    arrays = {name: np.load(path) for name, path in paths.items() if path.exists()}
    assert json.dumps(list(run.prompts)) == json.dumps(meta["request_ids"])
    for row, request in enumerate(run.prompts):
        start = meta["input_lengths"][row]
        assert run.prompts[request] == arrays["input_tokens"][row, :start].tolist()
        for beam, length in enumerate(meta["output_lengths"][row]):
            assert ((request, beam) in run) == (length is not None)
            if length is None:
                continue
            output, new = run[request, beam], slice(start, start + length)
            assert len(output.tokens) == length
            assert (
                output.tokens == arrays["output_tokens"][row * run.beam_width + beam, new].tolist()
            )
            if "log_probs" in arrays:
                assert_same(output.log_probs, arrays["log_probs"][row, beam, new])
            if "logits_generation" in arrays:
                assert_same(output.logits, arrays["logits_generation"][row, beam, :length])
    runs.use(run, folder)
    return True
