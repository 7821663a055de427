"""`score`: a model's logits for the tokens that an engine chose."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

from tenspan._core.handle import Handle
from tenspan.interop.intake import operand
from tenspan.interop.values import on_host
from tenspan.testing.canaries import LENGTH_CANARIES
from tenspan.testing.reference.batches import output_logits
from tenspan.testing.reference.calibration import DEFAULT_PRECISIONS, calibrate, wanted_precisions
from tenspan.testing.reference.consistency import require_scorable
from tenspan.testing.reference.model import Reference, is_model, require_known, split_rows
from tenspan.testing.reference.progress import Progress, tracked
from tenspan.testing.runs import (
    Key,
    Run,
    describe,
    fills_context,
    share_context_logits,
    stop_length,
    without_copies,
)
from tenspan.testing.softmax import log_probs_of


def score(
    model: Any,
    run: Run,
    *,
    precisions: str | Iterable[str] = DEFAULT_PRECISIONS,
    dtype: object = "float32",
    device: object = "cpu",
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> Run:
    """A golden for `run` alone: the model's logits and log-probs for the run's own tokens.

    Nothing diverges from it, so every step is judged. The arguments are as for `record`. `model`
    may also be a function from a list of tokens to a row of logits for each, which predicts the
    next, but its golden has no noise. An output that stops early without an end token is scored
    with the likeliest one added, and an equal beam of a search with the next.
    """
    if not isinstance(run, Run):
        raise TypeError(f"run must be a Run, not a {type(run).__name__}; see Run.load")
    run = without_copies(run)
    keys = [key for key in run if key[0] in run.prompts]
    if not keys:
        raise ValueError("the run has no outputs to score")
    golden = run.blank()
    reference = None
    logits_for: Callable[[list[int], list[int]], tuple[Any, Any]]
    if callable(model) and not is_model(model):
        logits_for = functools.partial(_call, model)
    else:
        reference = Reference(model, dtype, device, trust_remote_code)
        for key in keys:
            tokens = run[key].tokens
            reference.require_fit(describe(*key), run.prompts[key[0]], tokens, len(tokens))
        require_scorable(reference, run, keys)
        logits_for, golden.meta = reference.logits, provenance(reference, run)
        # An engine that knows only one of the model's end tokens must not pass by saying so.
        # Nor must one fail that stops at them and does not say so.
        end_ids = reference.special_ids("eos")
        outputs = (run[key].tokens for key in keys)
        stops = {t[-1] for t in outputs if t and stop_length(run, t) != len(t)}
        if set(end_ids) & {*run.end_ids, *stops}:
            golden.end_ids = tuple(dict.fromkeys([*run.end_ids, *end_ids]))
        elif not run.ignore_eos:
            passed = {token for key in keys for token in run[key].tokens[:-1]} & {*end_ids}
            if passed:
                golden.meta["passed_end"] = min(passed)
    twins = wanted_precisions(precisions, reference)
    golden.meta["scored"] = True
    keys.sort(key=lambda key: key[1])  # other beams share beam 0's context logits
    for key in tracked(keys, lambda key: describe(*key), progress):
        prompt, tokens = run.prompts[key[0]], run[key].tokens
        length = stop_length(golden, tokens)
        is_short = (
            golden.end_ids and not golden.ignore_eos and (length is None or length > len(tokens))
        )
        has_room = reference is None or reference.fits(prompt, len(tokens) + 1)
        if is_short and has_room and not fills_context(golden, prompt, tokens):
            # The engine may have left out its end token, and only the next row can show that.
            context, logits = logits_for(prompt, [*tokens, golden.end_ids[0]])
            tokens = [*tokens, *_best_of(_unused_ends(golden, key, tokens), operand(logits)[-1])]
            logits = logits[: len(tokens)]
        else:
            context, logits = logits_for(prompt, tokens)
        add_output(golden, key, tokens, context, logits)
    if reference is not None:
        calibrate(reference, golden, twins, progress)
    return golden


def score_outputs(reference: Reference, run: Run) -> Run:
    """A golden without noise, and without the prompts' rows, which for long ones are huge."""
    golden = run.blank()
    golden.meta = provenance(reference, run) | {"scored": True}
    for key in run:
        prompt, tokens = run.prompts[key[0]], run[key].tokens
        reference.require_fit(describe(*key), prompt, tokens, len(tokens))
        add_output(golden, key, tokens, None, output_logits(reference, prompt, tokens))
    return golden


def _unused_ends(golden: Run, key: Key, tokens: list[int]) -> list[int]:
    """A search gives no sequence twice, so equal beams have left out different end tokens."""
    better = [(key[0], beam) for beam in range(key[1] if golden.is_search else 0)]
    taken = [golden[each].tokens for each in better if each in golden]
    return [end for end in golden.end_ids if [*tokens, end] not in taken] or list(golden.end_ids)


def _best_of(tokens: list[int], row: Handle) -> list[int]:
    """The one with the largest logit, or none if the row has none of them."""
    known = [token for token in tokens if 0 <= token < len(row)]
    values = on_host(row)
    return sorted(known, key=lambda token: -values[token])[:1]


def _call(
    function: Callable[[list[int]], Any], prompt: list[int], tokens: list[int]
) -> tuple[Any, Any]:
    if not prompt:
        raise ValueError("a prompt is empty, so no row chooses its first token: add a start token")
    count = len(prompt) + len(tokens[:-1])
    try:
        rows = operand(function(prompt + tokens[:-1]))
    except (TypeError, AttributeError) as error:
        if not hasattr(function, "named_modules"):
            raise
        raise TypeError(
            f"this {type(function).__name__} is no Hugging Face model that generates, and takes no "
            "list of tokens: pass such a model, or a function that calls this one"
        ) from error
    if rows.ndim == 3 and len(rows) == 1:
        rows = rows[0]
    if rows.ndim != 2 or len(rows) != count:
        raise ValueError(
            f"the model gave shape {rows.shape} for {count} tokens, not a row of logits for each"
        )
    return split_rows(rows, prompt, tokens)


def provenance(reference: Reference, run: Run) -> dict[str, Any]:
    """A golden's `meta`: what made it, and what `verify` must know of the model."""
    forced = min(map(reference.forced_tokens, run.prompts.values()), key=len)
    extras: dict[str, Any] = {"forced_tokens": forced, "encoder_decoder": reference.has_encoder}
    count = max([run.max_new_tokens or 0, *(len(each.tokens) for each in run.outputs.values())])
    start = 1 if reference.has_encoder else max(map(len, run.prompts.values()))
    if start + count >= reference.lengths.context:
        extras["full_context"] = int(reference.lengths.context)
    lengths = {name: getattr(reference.lengths, name) for name in LENGTH_CANARIES}
    extras |= {name: int(length) for name, length in lengths.items() if math.isfinite(length)}
    return reference.provenance | {name: value for name, value in extras.items() if value}


def add_output(golden: Run, key: Key, tokens: list[int], context: Any, logits: Any) -> None:
    """Adds `tokens` with their logits and log-probs. A request keeps one copy of `context`."""
    rows = operand(logits)
    require_known(describe(*key), tokens, rows.shape[1])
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
