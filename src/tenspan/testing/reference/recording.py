"""`record`: a golden of a model's own output."""

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any

from tenspan.testing.arguments import as_integer
from tenspan.testing.reference.calibration import DEFAULT_PRECISIONS, calibrate, wanted_precisions
from tenspan.testing.reference.consistency import (
    cache_follows_beams,
    require_agreement,
    require_decodable,
)
from tenspan.testing.reference.loading import load_tokenizer
from tenspan.testing.reference.model import Reference
from tenspan.testing.reference.progress import Progress, tracked
from tenspan.testing.reference.prompts import checked_prompts, encode, needs_tokenizer
from tenspan.testing.reference.scoring import add_output, provenance
from tenspan.testing.runs import Run, describe


def record(
    model: Any,
    prompts: Iterable[Any] | Mapping[Any, Any],
    *,
    max_new_tokens: int = 32,
    beam_width: int = 1,
    precisions: str | Iterable[str] = DEFAULT_PRECISIONS,
    dtype: object = "float32",
    ignore_eos: bool = False,
    device: object = "cpu",
    length_penalty: float = 0.0,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> Run:
    """A golden from a Hugging Face decoder or encoder-decoder: a name, a folder or a model.

    A prompt is a list of token ids, a string, or a list of chat messages. `tokenizer`, by default
    the model's own, encodes strings and supplies the chat template.

    Decoding is greedy, or a search of `beam_width` beams, whatever the model's own settings say.
    Beams rank by summed log-prob over length to the power `length_penalty`. An output stops after
    `max_new_tokens`, or at any of the model's end tokens unless `ignore_eos` is set.

    The golden keeps the noise of each of `precisions`: the errors that a correct engine of that
    precision would have. `verify` judges by those under the policy of the same name.

    The model computes in `dtype` on `device`, where the logits stay. `trust_remote_code` lets a
    checkpoint run Python code of its own. `progress(done, total, name)` is called before each
    request, and then before each batch of twins. This needs the `hf` extra.
    """
    count = as_integer("max_new_tokens", max_new_tokens, 1)
    beam_width = as_integer("beam_width", beam_width, 1)
    if not math.isfinite(length_penalty):
        raise ValueError(f"length_penalty must be finite, not {length_penalty}")
    given = checked_prompts(prompts)
    reference = Reference(model, dtype, device, trust_remote_code)
    twins = wanted_precisions(precisions, reference)
    if any(map(needs_tokenizer, given.values())):
        tokenizer = _tokenizer(tokenizer or reference.name, trust_remote_code)

    encoded = {request: encode(request, prompt, tokenizer) for request, prompt in given.items()}
    texts = [encoded[request] for request, prompt in given.items() if needs_tokenizer(prompt)]
    end_ids = _end_ids(reference, tokenizer, texts)
    golden = Run(
        encoded,
        max_new_tokens=count,
        end_id=end_ids,
        ignore_eos=bool(ignore_eos),
        pad_id=next(iter(reference.special_ids("pad") + end_ids), None),
        length_penalty=float(length_penalty) if beam_width > 1 else None,
    )
    golden.beam_width = beam_width
    golden.meta = provenance(reference, golden)
    for request, prompt in golden.prompts.items():
        reference.require_fit(describe(request), prompt, [], count)
        # transformers would fill the beams that are left over with junk.
        free_steps = count - len(reference.forced_tokens(prompt))
        if beam_width > (outputs := reference.vocab_size ** min(free_steps, 8)):
            raise ValueError(
                f"beam_width is {beam_width}, but {describe(request)} has only {outputs} possible "
                "outputs: use fewer beams, or more new tokens"
            )

    require_decodable(reference, golden.prompts.values(), count)
    stops, penalty = [] if ignore_eos else end_ids, float(length_penalty)
    may_cache = beam_width > 1 and cache_follows_beams(reference)
    for request in tracked(list(golden.prompts), describe, progress):
        prompt = golden.prompts[request]
        if beam_width == 1:
            tokens, logits = reference.greedy(prompt, count, stops)
            add_output(golden, (request, 0), tokens, reference.context_logits(prompt), logits)
            continue
        beams = reference.beam_search(prompt, count, stops, beam_width, penalty, may_cache)
        for beam, tokens in enumerate(beams):
            add_output(golden, (request, beam), tokens, *reference.logits(prompt, tokens))
    require_agreement(reference, golden, golden)
    calibrate(reference, golden, twins, progress)
    return golden


def _end_ids(reference: Reference, tokenizer: Any, texts: list[Any]) -> list[int]:
    """Some chat models end a turn with the tokenizer's end token, which their config leaves out."""
    stated, own = reference.special_ids("eos"), getattr(tokenizer, "eos_token_id", None)
    # A model that states none is not meant to stop.
    if stated and own is not None and own not in stated and any(own in ids for ids in texts):
        return [*stated, own]
    return stated


def _tokenizer(source: Any, trust_remote_code: bool) -> Any:
    if isinstance(getattr(source, "padding", 0) or getattr(source, "truncation", 0), dict):
        # The tokenizers library applies whatever padding and truncation its file was saved with.
        source = copy.deepcopy(source)
        source.no_padding()
        source.no_truncation()
    if hasattr(source, "encode") and not isinstance(source, str):
        return source
    if not source:
        raise ValueError("this model has no name to find a tokenizer by: pass tokenizer, or ids")
    return load_tokenizer(source, trust_remote_code)
