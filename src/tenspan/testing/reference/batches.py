"""Teacher-forcing several requests in one pass, with or without a planted fault."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from tenspan.testing.reference.borrowing import tensors_kept
from tenspan.testing.reference.libraries import import_torch
from tenspan.testing.reference.model import Reference


def output_logits(reference: Reference, prompt: list[int], tokens: list[int]) -> Any:
    """The rows that choose `tokens`, without the prompt's, which for a long one are huge."""
    if reference.depends_on_length(len(prompt) + len(tokens)):
        return reference.logits(prompt, tokens)[1]
    return batch_logits(reference, [(prompt, tokens)], contextlib.nullcontext())[0][1]


def batch_logits(
    reference: Reference,
    sequences: list[tuple[list[int], list[int]]],
    arithmetic: contextlib.AbstractContextManager[Any],
    *,
    with_prompt: bool = False,
    skips_position: bool = False,
    hidden_prompt: Callable[[int], slice] | None = None,
) -> list[tuple[Any, Any]]:
    """For each prompt and its tokens, the prompt's rows or None, and those that choose the tokens.

    With `skips_position`, decode steps have positions one too high. `hidden_prompt` is given a
    prompt's length, and says which part of it an encoder-decoder's decoder cannot see.
    """
    torch, model = import_torch(), reference.module
    accepted = inspect.signature(model.forward).parameters
    starts = [[reference.start_id] if reference.has_encoder else prompt for prompt, _ in sequences]
    fed = [start + tokens[:-1] for start, (_, tokens) in zip(starts, sequences, strict=True)]
    ids, mask = _padded(fed, reference.device)
    inputs: dict[str, Any] = {}
    # The column of `ids` that holds each token.
    columns = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    if skips_position:
        later = columns + (columns >= ids.new_tensor([[len(start)] for start in starts]))
        positions = "decoder_" * reference.has_encoder + "position_ids"
        if ids.shape[1] < reference.lengths.context:
            # A masked token makes the gap where a model counts positions itself. Elsewhere it goes
            # last, as some models make their table of positions only as long as their input.
            columns = columns if positions in accepted else later
            blank = ids.new_zeros((len(ids), ids.shape[1] + 1))
            ids, mask, later = (blank.scatter(1, columns, each) for each in (ids, mask, later))
        if positions in accepted:
            inputs[positions] = later.clamp(max=min(reference.lengths.context - 1, 1 << 40))
    first = 0 if with_prompt else min(map(len, starts)) - 1
    if first and "logits_to_keep" in accepted:
        inputs["logits_to_keep"] = ids.shape[1] - first

    with reference.running(), tensors_kept(model), arithmetic:
        if reference.has_encoder:
            prompts, seen = _padded([prompt for prompt, _ in sequences], reference.device)
            inputs |= {"input_ids": prompts, "attention_mask": seen}
            inputs |= {"decoder_input_ids": ids, "decoder_attention_mask": mask}
            if hidden_prompt:
                inputs["encoder_outputs"] = _encoded(reference, prompts, seen, ids[:, :1])
                for row, (prompt, _) in enumerate(sequences):
                    seen[row, hidden_prompt(len(prompt))] = 0
        else:
            inputs |= {"input_ids": ids, "attention_mask": mask}
        logits = reference.whole_pass(inputs)

    found = []
    for rows, own, start, (_, tokens) in zip(logits, columns, starts, sequences, strict=True):
        rows = rows[first - ids.shape[1] :]  # PEFT's prompt tuning puts rows of its own first.
        context = rows[: len(start)] if with_prompt and not reference.has_encoder else None
        found.append((context, rows[own[len(start) - 1 :][: len(tokens)] - first]))
    return found


def _encoded(reference: Reference, prompts: Any, mask: Any, starts: Any) -> Any:
    """The encoder's output as the whole model has it, since PEFT may add tokens on the way."""
    outputs: list[Any] = []
    with reference.module.get_encoder().register_forward_hook(
        lambda *call: outputs.append(call[2])
    ):
        inputs = {"input_ids": prompts, "attention_mask": mask, "decoder_input_ids": starts}
        reference.whole_pass(inputs)
    return outputs[0]


def _padded(rows: list[list[int]], device: Any) -> tuple[Any, Any]:
    """The ids, padded on the right, where no earlier token can see it, and their mask."""
    longest = max(map(len, rows))
    ids = [row + row[-1:] * (longest - len(row)) for row in rows]
    mask = [[1] * len(row) + [0] * (longest - len(row)) for row in rows]
    return import_torch().tensor(ids, device=device), import_torch().tensor(mask, device=device)
