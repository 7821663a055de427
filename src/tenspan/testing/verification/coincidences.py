"""What a faulty sampler does every time, and a correct one only by a chance that can be told."""

import math
import operator
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tenspan.testing.runs import Key, describe
from tenspan.testing.verification.failure import Kind
from tenspan.testing.verification.measurement import Measurement, joined
from tenspan.testing.verification.penalties import NGRAM_SIZES
from tenspan.testing.verification.seeds import held_number_evidence
from tenspan.testing.verification.tallies import Draws
from tenspan.testing.verification.unnormalised import ENDS, tilt_surprise

_SHARE_OF_PROMPTS = 0.9  # The fault may spare the others, so that one of them refutes nothing.
_LESSER_KEPT = 0.05  # Near ties make a greedy engine seem to keep this share of the other draws.
_WILD = 1e-3  # Draws with a greater tail show in the summed log-prob.


class Coincidence(NamedTuple):
    surprise: float  # The negative logarithm of its chance, at the least.
    kind: Kind
    what: str
    cause: str
    key: Key | None = None

    @property
    def message(self) -> str:
        return f"{self.what}, which has a chance of {math.exp(-self.surprise):.1g}"


def late_ends(draws: dict[Key, Draws]) -> Coincidence:
    """A count would understate this: an end token is often nearly certain where it is likely."""
    first = min((own.end_step for own in draws.values() if own.end_step is not None), default=None)
    return Coincidence(
        float(sum(own.unended[:first].sum() for own in draws.values())),
        "length",
        "no output stops at an end token" + ("" if first is None else f" before step {first}"),
        "a minimum length or a ban keeps the sampler from ending",
    )


def early_ends(draws: dict[Key, Draws]) -> Coincidence:
    """A cut falls where an end token is unlikely, and all such steps together seldom draw one."""
    chances = np.sort(joined(own.end_chances for own in draws.values()))
    steps = {key: own.end_step for key, own in draws.items() if own.end_step is not None}
    ends = {key: draws[key].end_chances[step] for key, step in steps.items()}
    keys = sorted((key for key in ends if ends[key] > 0), key=lambda key: ends[key])
    cause = "outputs are cut short, as by a limit on the total length or by lost tokens"
    if not keys:
        return Coincidence(0.0, "length", "no output ends", cause)
    rare = np.searchsorted(chances, [ends[key] for key in keys], "right")
    # An output that ends hides its later steps, which could have been rarer still.
    expected = np.cumsum(chances)[rare - 1] * (1 + math.log(len(chances)) / len(draws))
    count, surprise = _rarest_count(expected)
    subject = f"{describe(*keys[0])} stops" if count == 1 else f"{count} outputs stop"
    what = f"{subject} where an end token is most unlikely"
    return Coincidence(surprise, "length", what, cause, keys[0])


def wild_draws(draws: dict[Key, Draws], least_tail: float) -> Coincidence:
    """A few draws from far down their rows hardly move the sum, and each may pass alone.

    One below `least_tail` fails by itself, and is left out.
    """
    tails = np.sort(joined(own.tails for own in draws.values()))
    expected = len(tails) * tails[(least_tail <= tails) & (tails < _WILD)]
    count, surprise = _rarest_count(expected) if len(expected) else (0, 0.0)
    return Coincidence(
        surprise,
        "sampler",
        f"{count} of the {len(tails):,} draws {'is' if count == 1 else 'are'} most unlikely",
        "the sampler now and then takes a random token, as when its noise overflows in 16 bits",
    )


def _rarest_count(expected: np.ndarray) -> tuple[int, float]:
    """The most surprising count of events and its surprise, given how many are due up to each."""
    counts = np.arange(1, len(expected) + 1)
    # This bounds the chance of so many events, and leaves count n a share of 1 / n(n + 1).
    surprises = np.cumsum(np.log(counts)) - counts * np.log(expected) - np.log(counts**2 + counts)
    return int(surprises.argmax()) + 1, float(surprises.max())


def shared_starts(measured: Measurement, draws: dict[Key, Draws]) -> Coincidence:
    """The surprise is the log-likelihood ratio of one draw for each prompt."""
    step, by_prompt = len(measured.scope.forced_tokens), defaultdict(list)
    for match in measured.matches:
        if match.key in draws and len(tokens := match.aligned.drawn_tokens) > step:
            first = tokens[step], float(draws[match.key].ceilings[step])
            by_prompt[tuple(match.aligned.prompt)].append(first)
    surprise = 0.0
    for samples in by_prompt.values():
        firsts, log_probs = zip(*samples, strict=True)
        of_copies = min(log_probs) - sum(log_probs) if len(set(firsts)) == 1 else -math.inf
        spared, hit = math.log(1 - _SHARE_OF_PROMPTS), math.log(_SHARE_OF_PROMPTS)
        surprise += float(np.logaddexp(spared, hit + of_copies))
    return Coincidence(
        surprise,
        "sampler",
        "the samples of each prompt start with the same token",
        "the first token is chosen once for all the samples of a prompt",
    )


def tilts(draws: dict[Key, Draws]) -> Coincidence:
    return Coincidence(
        tilt_surprise([own.id_offsets for own in draws.values()]),
        "sampler",
        "the draws favour the ids at one end of the vocabulary",
        "the random number does not have the range of the summed probabilities",
    )


def held_numbers(draws: dict[Key, Draws]) -> Coincidence:
    evidence = np.sum([held_number_evidence(own.shares) for own in draws.values()], 0)
    return Coincidence(
        float(evidence.max()) - math.log(evidence.size),
        "sampler",
        "neighbouring steps draw from the same place in their rows",
        "the random generator advances only once in several steps, as in a captured loop",
    )


def fallbacks(draws: dict[Key, Draws]) -> Coincidence:
    evidence = np.sum([own.fallback_evidence for own in draws.values()], 0)
    end = ENDS[evidence.max(1).argmax()]
    return Coincidence(
        float(evidence.max()) - math.log(evidence.size),
        "sampler",
        f"the {end} token that top_k and top_p keep is drawn far too often",
        ("the temperature is lower, or " if end == "best" else "")
        + "the probabilities are not normalised again after the cut",
    )


def avoided_ngrams(draws: dict[Key, Draws]) -> Coincidence:
    evidence = np.sum([own.ngram_evidence for own in draws.values()], 0)
    size = NGRAM_SIZES[evidence.max((1, 2)).argmax()]
    return Coincidence(
        float(evidence.max()) - math.log(evidence.size),
        "sampler",
        f"n-grams of {size} tokens are repeated far less often than the model predicts",
        "no_repeat_ngram_size, or a penalty on repeated phrases such as DRY, is left on",
    )


def banned_token(
    measured: Measurement, draws: dict[Key, Draws], *, are_independent: bool = False
) -> Coincidence:
    """Each draw stakes an equal share on its tokens, so their number is the price of choosing."""
    # Requests with one seed all miss a token together, so then only one counts at each step.
    join = operator.add if are_independent else max
    by_token: dict[int, dict[int, float]] = defaultdict(dict)
    for own in draws.values():
        for (token, step), ratio in own.ban_evidence.items():
            by_token[token][step] = join(ratio, by_token[token].get(step, 0.0))
    drawn = [token for match in measured.matches for token in match.aligned.tokens]
    undrawn = by_token.keys() - {*drawn, *measured.scope.end_ids}  # Ends have their own tests.
    evidence, token = max(((sum(by_token[t].values()), t) for t in undrawn), default=(0.0, -1))
    return Coincidence(
        evidence - math.log(len(drawn) + 1),
        "sampler",
        f"token {token} is never drawn",
        "a list of banned tokens or a logit bias is left on in the sampler",
    )


def greedy_output(draws: dict[Key, Draws]) -> Coincidence:
    """The surprise is the log-likelihood ratio of greedy decoding, in the likeliest output."""

    def surprise_of(key: Key) -> float:
        own = draws[key]
        of_best = np.log1p(_LESSER_KEPT * np.expm1(own.ceilings)) - own.ceilings
        return float(np.where(own.is_lesser, math.log(_LESSER_KEPT), of_best).sum())

    key = max(draws, key=surprise_of)
    return Coincidence(
        surprise_of(key) - math.log(len(draws)),
        "sampler",
        f"{describe(*key)} draws hardly any token but the best",
        "a request is decoded greedily, or at a far lower temperature than the run states",
        key,
    )
