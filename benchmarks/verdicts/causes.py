"""The causes that a report can give for a failure, and the canaries that it can be blind to."""

from enum import StrEnum


class Cause(StrEnum):
    """Each value is the phrase by which a report's cause is recognised."""

    EVERY_STEP = "every step"  # Weights, a layer's arithmetic or a setting.
    DECODE_STEPS = "decode steps only"  # Positions or the KV cache.
    POSITIONS = "off by one"
    LENGTH = "from position"
    BLOCK_BOUNDARIES = "block boundaries"
    PADDING = "short prompts only"
    TEMPERATURE = "temperature"
    PENALTY = "penalty"
    SWAPPED_REQUESTS = "swapped requests"
    STEP_OFF = "one step off"
    NOT_NORMALISED = "not normalised"
    SOME_REQUESTS = "only request"


class Canary(StrEnum):
    """Each value is a name in `report.blind_to`."""

    FOUR_BIT_WEIGHTS = "4-bit weights"
    LOST_SLOT = "one lost cache slot"
    LOST_WINDOW = "a lost window"
    POSITIONS = "positions off by one"
    TEMPERATURE = "a temperature of 1.05"
    SCALED_LAYER = "one layer scaled by 1.05"
    ATTENTION_SCALE = "an attention scale 5% too large"
    EPSILON = "a norm epsilon 1e-4 too large"
    ROPE_BASE = "a rope base 20% too small"
    BLOCK_BOUNDARIES = "a lost slot at block boundaries only"
    ONE_REQUEST = "a wrong cache in one request"
    PENALTY = "a repetition penalty of 1.05"
    TOP_K = "a softmax of the best 40 tokens alone"


def cause_in(text: str) -> Cause | None:
    """The cause that `text` names first, so that a list of guesses earns only its first."""
    text = text.lower()
    return min((cause for cause in Cause if cause in text), key=text.index, default=None)
