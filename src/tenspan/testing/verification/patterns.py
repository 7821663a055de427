"""Finding which steps of a run are wrong, given that the golden says how noisy each one is."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from tenspan.testing.runs import describe
from tenspan.testing.verification.noise import FieldNoise
from tenspan.testing.verification.scope import Alignment
from tenspan.testing.verification.signature_fits import signature_share
from tenspan.testing.verification.signatures import SIGNATURES
from tenspan.testing.verification.steps import BLOCK

DECODE = "decode steps only, while the prompt's pass is right: check positions and the KV cache"
PADDING = "short prompts only, while the longest is right: check padding and the attention mask"
BLOCKS = "block boundaries"
LENGTH = "check the sliding window, rope scaling and anything else that depends on the length"
EVERY_STEP = (
    "the errors are spread over every step: check the quantisation of the weights and the KV "
    "cache, each layer's arithmetic, and settings such as the rope base"
)
_WRONG, _FAR_OFF = 3.0, 6.0  # A step's error, as a multiple of the noise.
_CLEAN, _CONTRAST = 1.3, 2.0  # Of the typical errors of the steps that a fault spares and hits.
_LISTED_REQUESTS = 3
_ABSURD_SHARE = 1000  # So much of a signature is no setting, and may overflow as a power.


def step_pattern(noise: FieldNoise, alignments: Sequence[Alignment], tolerance: float) -> str:
    """The cause that fits the steps that are wrong, and those that are spared."""
    levels, is_compared = noise.levels(noise.run), noise.is_compared
    fits = sorted(_fitting_signatures(noise, tolerance))
    for _, name, share in fits[:1]:
        if name == "positions" and abs(share) < 2:
            return SIGNATURES[name].cause(share)
    ratios = noise.step_ratios(noise.run) / tolerance
    is_wrong = (ratios > _WRONG) & is_compared

    def is_clean(group: np.ndarray) -> bool:
        """A few steps vary so much that only a wrong one or a great excess speaks against them."""
        room = max(_CLEAN, math.exp(0.7 / math.sqrt(group.sum())))
        is_quiet = noise.ratio(levels, group) < tolerance * room
        return is_quiet and bool(is_wrong[group].mean() <= (0.2 if noise.flip else 0.02))

    for cause, is_spared in _suspects(noise, alignments, is_wrong):
        spared, hit = is_spared & is_compared, ~is_spared & is_compared
        if spared.any() and hit.any() and is_clean(spared):
            contrast = noise.ratio(levels, hit) / noise.ratio(levels, spared)
            if contrast > _CONTRAST or ratios[hit].max() > _FAR_OFF:
                return cause
    settings = (SIGNATURES[name].cause(share) for _, name, share in fits if name != "positions")
    return next(settings, EVERY_STEP)


def _fitting_signatures(noise: FieldNoise, tolerance: float) -> Iterator[tuple[float, str, float]]:
    """Each fault in the model that explains the errors, as the ratio left, its name and share."""
    run = noise.run
    before = noise.ratio(noise.levels(run), noise.is_compared)
    for name, errors in noise.steps.signatures.items():
        if SIGNATURES[name].is_in_model:
            share, limit = signature_share(noise, run, name, 1)
            left = run._replace(values=run.values - share * run.along(errors).values)
            after = noise.ratio(noise.levels(left), noise.is_compared)
            if limit < abs(share) < _ABSURD_SHARE and after < max(_CLEAN * tolerance, before / 2):
                yield after, name, share


def _suspects(
    noise: FieldNoise, alignments: Sequence[Alignment], is_wrong: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Each cause with the steps that it would spare, the most specific first."""
    owners, steps, positions = noise.steps.owners, noise.steps.steps, noise.steps.positions
    wrong = np.flatnonzero(is_wrong)
    onsets = wrong[np.unique(owners[wrong], return_index=True)[1]]

    # If all go wrong at one position, only a recovery tells a block's boundary from a length.
    ratios = noise.step_ratios(noise.run)
    later = (positions > positions[onsets].min(initial=1 << 40)) & (steps > 0)
    recovers = later.any() and np.median(ratios[onsets]) > 3 * np.median(ratios[later])
    if len(onsets) > 1 and (len(set(positions[onsets])) > 1 or recovers):
        for block in (4 * BLOCK, 2 * BLOCK, BLOCK, BLOCK // 2):
            phases = positions % block
            phase = int(np.bincount(phases[onsets]).argmax())
            is_at = (phases == phase) & (steps > 0)
            is_aligned = is_at[onsets].sum() >= max(0.75 * len(onsets), 2)
            if is_aligned and phase in (0, 1, block - 1) and steps[onsets].max() > 1:
                # A wrong step leaves wrong keys and values in the cache for the later ones.
                passed = np.cumsum(is_at)
                before = passed == (passed - is_at)[np.searchsorted(owners, owners)]
                yield f"{BLOCKS}, every {block} tokens: check the paged KV cache", before

    counts = np.bincount(owners, minlength=len(alignments))
    ruined = np.flatnonzero(np.bincount(owners[wrong], minlength=len(counts)) > 0.7 * counts)
    if not is_wrong[steps == 0].any():  # A long prompt would be wrong from its first step on.
        yield from _few_requests(alignments, owners, ruined)

    if len(wrong):
        start = int(positions[wrong].min())
        is_before = positions < start
        rate = is_wrong[~is_before].mean()
        # The decode steps before it must be too many to have been spared by luck.
        if (is_before & (steps > 0)).sum() * rate > 6 and rate > 0.3:
            yield (
                f"wrong from position {start} on: {LENGTH}",
                is_before,
            )

    yield from _few_requests(alignments, owners, ruined)
    yield DECODE, steps == 0
    lengths = np.array([len(aligned.prompt) for aligned in alignments])[owners]
    hit = np.unique(owners[wrong])
    if 2 * len(hit) >= len(np.unique(owners[lengths < lengths.max()])):
        yield PADDING, lengths == lengths.max()
    yield from _few_requests(alignments, owners, hit)


def onset_in(cause: str) -> int | None:
    """The first wrong position, if the cause is the length."""
    found = re.match(r"wrong from position (\d+) on", cause)
    return None if found is None else int(found[1])


def _few_requests(
    alignments: Sequence[Alignment], owners: np.ndarray, hit: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    if 0 < 4 * len(hit) <= len(alignments) + 2:
        requests = list(dict.fromkeys(alignments[owner].key[0] for owner in hit))
        names = ", ".join(map(describe, requests[:_LISTED_REQUESTS]))
        names += " and others" * (len(requests) > _LISTED_REQUESTS)
        cause = f"only {names} went wrong: check what is special there, and what a batch shares"
        yield cause, ~np.isin(owners, hit)
