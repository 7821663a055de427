"""Drafts with a known outcome, for testing speculative decoding."""

import random
from dataclasses import dataclass

from tenspan.functions import zeros
from tenspan.interop.values import on_host
from tenspan.tensor import Tensor
from tenspan.testing.arguments import as_integer
from tenspan.testing.runs import Output, RequestId, Run, describe, held_top_rows, set_tops


@dataclass(frozen=True)
class Draft:
    """`tokens` proposed from step 1 on, of which a right engine takes the first `accepted`.

    `logits` is None, or has a row for each token: the golden's, or zeros for a wrong one.
    """

    __module__ = "tenspan.testing"

    tokens: list[int]
    accepted: int
    logits: Tensor | None


def make_drafts(
    golden: Run, max_tokens: int, *, logits: bool = False, seed: int = 0
) -> tuple[dict[RequestId, Draft], Run]:
    """A `Draft` for each request, and the run that one speculative step on it should give.

    That is the first token, the accepted ones and one more. The first request has an empty draft
    and keeps its whole output, as does any whose output is a single token. The others propose 1
    to `max_tokens` tokens, as `seed` decides, and carry logits if `logits` is set.
    """
    max_tokens = as_integer("max_tokens", max_tokens, 1)
    if golden.beam_width > 1:
        raise ValueError(f"drafts need a golden of one beam, not {golden.beam_width}")
    if golden.scored:
        raise ValueError("drafts need the model's own tokens, not a scored golden: use record")
    for request in golden.prompts:
        if request not in golden or (logits and golden[request].logits is None):
            raise ValueError(
                f"the golden has no {'logits' if logits else 'output'} for {describe(request)}"
                + "; a compact one has none, so record it with --full" * logits
            )

    chance = random.Random(seed)
    # Logits may be padded past the vocabulary, but ids that occur are valid for certain.
    seen = {t for r, prompt in golden.prompts.items() for t in prompt + golden[r].tokens if t >= 0}
    known = sorted(seen - {*golden.end_ids, golden.pad_id})
    drafts, expected = {}, golden.blank()
    expected.meta = {**golden.meta, "cut_for_drafts": True}
    for place, request in enumerate(golden.prompts):
        output = golden[request]
        later = output.tokens[1:] if place else []
        count = chance.randint(1, min(max_tokens, len(later))) if later else 0
        # The token after the accepted ones must exist too.
        accepted = chance.randint(0, min(count, len(later) - 1)) if later else 0
        wrong = [_other_than(right, known, chance) for right in later[accepted:count]]
        rows = _draft_logits(output.logits, count, accepted) if logits else None
        drafts[request] = Draft(later[:accepted] + wrong, accepted, rows)
        _add_cut(expected, request, output, accepted + 2 if later else len(output.tokens))
    return drafts, expected


def _other_than(right: int, known: list[int], chance: random.Random) -> int:
    picks = chance.sample(known, min(2, len(known)))
    return next(token for token in (*picks, 0, 1) if token != right)


def _draft_logits(golden: Tensor | None, count: int, accepted: int) -> Tensor | None:
    if golden is None:
        return None
    rows = zeros((count, golden.shape[1]), golden.dtype, device=golden.device)
    rows[:accepted] = golden[1 : accepted + 1]
    return rows


def _add_cut(expected: Run, request: RequestId, output: Output, length: int) -> None:
    log_probs = None if output.log_probs is None else output.log_probs[:length]
    total = None if log_probs is None else on_host(log_probs).sum(dtype="float64")
    expected.add(
        request,
        output.tokens[:length],
        log_probs=log_probs,
        cum_log_prob=total,
        top_log_probs=None if (tops := output.top_log_probs) is None else tops[:length],
        logits=None if output.logits is None else output.logits[:length],
        context_logits=output.context_logits,
    )
    held = {field: held_top_rows(output, field) for field in ("logits", "context_logits")}
    kept = {f: rows[:length] if f == "logits" else rows for f, rows in held.items() if rows}
    set_tops(expected[request], kept)
