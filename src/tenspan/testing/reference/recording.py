"""`record`: a golden of a model's own output."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from tenspan.testing.arguments import as_integer
from tenspan.testing.reference.loading import load_tokenizer
from tenspan.testing.reference.model import Reference
from tenspan.testing.reference.scoring import add_output
from tenspan.testing.runs import Run, by_request
from tenspan.testing.runs.values import describe


def record(
    model: Any,
    prompts: Iterable[Any] | Mapping[Any, Any],
    *,
    max_new_tokens: int = 32,
    beam_width: int = 1,
    dtype: object = "float32",
    ignore_eos: bool = False,
    device: object = "cpu",
    length_penalty: float = 0.0,
    tokenizer: Any = None,
) -> Run:
    """A golden from a Hugging Face decoder or encoder-decoder: a name, a folder or a model.

    Prompts are lists of tokens, or strings for `tokenizer`, by default the model's own. Decoding is
    greedy, or a search of `beam_width` beams, whatever the model's own settings say; beams rank by
    summed log-prob over length to the power `length_penalty`. An output stops after
    `max_new_tokens`, or at the end token unless `ignore_eos` is set. The model computes in `dtype`
    on `device`, where the logits stay. It needs the `hf` extra.
    """
    max_new_tokens = as_integer("max_new_tokens", max_new_tokens, 1)
    beam_width = as_integer("beam_width", beam_width, 1)
    if not math.isfinite(length_penalty):
        raise ValueError(f"length_penalty must be finite, not {length_penalty}")
    given = by_request(prompts)
    if not given:
        raise ValueError("there are no prompts to record")
    reference = Reference(model, dtype, device)
    if any(isinstance(prompt, str) for prompt in given.values()):
        encode = _tokenizer(tokenizer or reference.name).encode
        given = {r: encode(text) if isinstance(text, str) else text for r, text in given.items()}

    end_id, pad_id = reference.special_id("eos"), reference.special_id("pad")
    golden = Run(
        given,
        max_new_tokens=max_new_tokens,
        end_id=end_id,
        ignore_eos=ignore_eos,
        pad_id=end_id if pad_id is None else pad_id,
    )
    golden.beam_width = beam_width
    golden.meta = reference.provenance | {"stops_at_end_id": not ignore_eos}
    if beam_width > 1:
        golden.meta["length_penalty"] = float(length_penalty)
    for request, prompt in golden.prompts.items():
        reference.require_fit(describe(request), prompt, [], max_new_tokens)
    for request, prompt in golden.prompts.items():
        stop = None if ignore_eos else end_id
        beams = reference.generate(prompt, max_new_tokens, beam_width, stop, float(length_penalty))
        for beam, (tokens, context, logits) in enumerate(beams):
            add_output(golden, (request, beam), tokens, context, logits)
    return golden


def _tokenizer(source: Any) -> Any:
    if hasattr(source, "encode") and not isinstance(source, str):
        return source
    if not source:
        raise ValueError("this model has no name to find a tokenizer by: pass tokenizer, or ids")
    return load_tokenizer(source)
