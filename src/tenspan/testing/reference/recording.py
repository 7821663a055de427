"""Goldens from a model: its own output, or its view of another engine's."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tenspan.interop.intake import operand
from tenspan.testing.arguments import as_integer
from tenspan.testing.reference.hugging_face import Reference, is_model, load_tokenizer, split_rows
from tenspan.testing.runs import Run, by_request, share_context_logits, without_copies
from tenspan.testing.runs.values import Key, describe
from tenspan.testing.softmax import log_probs_of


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
            _add(golden, (request, beam), tokens, context, logits)
    return golden


def _tokenizer(source: Any) -> Any:
    if hasattr(source, "encode") and not isinstance(source, str):
        return source
    if not source:
        raise ValueError("this model has no name to find a tokenizer by: pass tokenizer, or ids")
    return load_tokenizer(source)


def score(model: Any, run: Run, *, dtype: object = "float32", device: object = "cpu") -> Run:
    """A golden for `run` alone: the model's logits and log-probs for the run's own tokens.

    Nothing diverges from it, so every step is judged. `model`, `dtype` and `device` are as for
    `record`. `model` may also be a function from a list of tokens to a row of logits for each,
    which predicts the next.
    """
    if not isinstance(run, Run):
        raise TypeError(f"run must be a Run, not a {type(run).__name__}; see Run.load")
    run = without_copies(run)
    keys = [key for key in run if key[0] in run.prompts]
    if not keys:
        raise ValueError("the run has no outputs to score")
    golden = run.blank()
    logits_for: Callable[[list[int], list[int]], tuple[Any, Any]]
    if callable(model) and not is_model(model):
        logits_for = functools.partial(_call, model)
    else:
        reference = Reference(model, dtype, device)
        for key in keys:
            tokens = run[key].tokens
            reference.require_fit(describe(*key), run.prompts[key[0]], tokens, len(tokens))
        logits_for, golden.meta = reference.logits, reference.provenance
    golden.meta["scored"] = True
    for key in sorted(keys, key=lambda key: key[1]):  # other beams share beam 0's context logits
        _add(golden, key, run[key].tokens, *logits_for(run.prompts[key[0]], run[key].tokens))
    return golden


def _call(
    function: Callable[[list[int]], Any], prompt: list[int], tokens: list[int]
) -> tuple[Any, Any]:
    if not prompt:
        raise ValueError("a prompt is empty, so no row chooses its first token: add a start token")
    count = len(prompt) + len(tokens[:-1])
    rows = operand(function(prompt + tokens[:-1]))
    if rows.ndim == 3 and len(rows) == 1:
        rows = rows[0]
    if rows.ndim != 2 or len(rows) != count:
        raise ValueError(
            f"the model gave shape {rows.shape} for {count} tokens, not a row of logits for each"
        )
    return split_rows(rows, prompt, tokens)


def _add(golden: Run, key: Key, tokens: list[int], context: Any, logits: Any) -> None:
    rows = operand(logits)
    if outside := [token for token in tokens if not 0 <= token < rows.shape[1]]:
        raise ValueError(
            f"{describe(*key)} has the token {outside[0]}, "
            f"and the model knows 0 to {rows.shape[1] - 1}"
        )
    log_probs = log_probs_of(tokens, rows).astype("float32")
    request, beam = key
    golden.add(
        request,
        tokens,
        beam=beam,
        log_probs=log_probs,
        cum_log_prob=log_probs.sum(),
        logits=rows,
        context_logits=context if beam == 0 else None,
    )
    if beam and (request, 0) in golden:
        share_context_logits(golden[request], golden[key])
