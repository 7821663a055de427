"""TensorRT-LLM's files, whose lengths come from the pad and end tokens, against NumPy."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fuzz import runs
from fuzz.oracle import or_refusal
from tenspan import testing as tt

_PAD, _END = 0, 3


def seeds() -> Iterator[bytes]:
    for beams in (1, 2):
        yield from (runs.BETWEEN_FILES.join(runs.sample_arrays(beams)[:n]) for n in (2, 6))


def check(data: bytes, folder: Path) -> bool:
    inputs, tokens = folder / "inputs.npy", folder / "tokens.npy"
    runs.lay_out(data, [inputs, tokens, *(folder / f"tokens_{name}.npy" for name in runs.VALUES)])
    if not (inputs.exists() and tokens.exists()):
        return False
    run = or_refusal(folder, tt.Run.load, tokens, inputs=inputs, pad_id=_PAD, end_id=_END)
    if run is None:
        return False
    prompts, sequences = np.load(inputs), np.load(tokens)
    assert len(list(run)) == len(sequences)
    for (request, beam), sequence in zip(run, sequences.tolist(), strict=True):
        prompt = prompts[request].tolist()
        while prompt and prompt[-1] == _PAD:
            prompt.pop()
        new = sequence[len(prompt) :][: sequences.shape[1] - prompts.shape[1]]
        assert run.prompts[request] == prompt == sequence[: len(prompt)]
        assert run[request, beam].tokens == new[: [*new, _END].index(_END) + 1]
    runs.use(run, folder)
    return True
