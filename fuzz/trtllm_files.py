"""TensorRT-LLM's files, whose lengths come from the pad and end tokens, against NumPy."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fuzz import npy_file, runs
from fuzz.oracle import or_refusal
from tenspan import testing as tt

_PAD, _END = 0, 3


def seeds() -> Iterator[bytes]:
    for beams in (1, 2):
        yield from (runs.BETWEEN_FILES.join(runs.sample_arrays(beams)[:n]) for n in (2, 6))
    prompts, outputs, lengths = (
        npy_file.as_text(np.array(values, "i1"))
        for values in ([1, 2, 2], [[0, 1, 3], [0, 2, 2]], [2, 1])
    )
    yield runs.BETWEEN_FILES.join([prompts, outputs, b"", b"", b"", b"", lengths])


def check(data: bytes, folder: Path) -> bool:
    inputs, tokens = folder / "inputs.npy", folder / "tokens.npy"
    values = [folder / f"tokens_{name}.npy" for name in runs.VALUES]
    runs.lay_out(data, [inputs, tokens, *values, lengths := folder / "input_lengths.npy"])
    if not (inputs.exists() and tokens.exists()):
        return False
    run = or_refusal(folder, tt.Run.load, tokens, inputs=inputs, pad_id=_PAD, end_id=_END)
    if run is None:
        return False
    prompts, sequences = np.load(inputs), np.load(tokens)
    assert len(list(run)) == len(sequences)
    for (request, beam), sequence in zip(run, sequences.tolist(), strict=True):
        if prompts.ndim == 1:  # an encoder-decoder's
            start = sum(np.load(lengths)[:request].tolist())
            prompt, new = prompts[start:][: np.load(lengths)[request]].tolist(), sequence[1:]
        else:
            prompt = prompts[request].tolist()
            while prompt and prompt[-1] == _PAD:
                prompt.pop()
            new = sequence[len(prompt) :][: sequences.shape[1] - prompts.shape[1]]
            assert prompt == sequence[: len(prompt)]
        assert run.prompts[request] == prompt
        assert run[request, beam].tokens == new[: [*new, _END].index(_END) + 1]
    runs.use(run, folder)
    return True
