"""`score`: a model's logits for the tokens that an engine chose."""

import functools
from collections.abc import Callable
from typing import Any

from tenspan.interop.intake import operand
from tenspan.testing.reference.loading import is_model
from tenspan.testing.reference.model import Reference, split_rows
from tenspan.testing.runs import Run, share_context_logits, without_copies
from tenspan.testing.runs.values import Key, describe
from tenspan.testing.softmax import log_probs_of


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
        add_output(golden, key, run[key].tokens, *logits_for(run.prompts[key[0]], run[key].tokens))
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


def add_output(golden: Run, key: Key, tokens: list[int], context: Any, logits: Any) -> None:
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
