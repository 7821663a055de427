"""The known faults that are tried on a check, so that it can say what it could not see."""

from tenspan.testing.precisions import INT4_BLOCKS, Precision

TEMPERATURE = PENALTY = LAYER_SCALE = ATTENTION_SCALE = 1.05
PRESENCE = 0.2  # It is taken from the logits of the output's earlier tokens.
LEAKED = 1.1  # A penalty or a temperature that one request leaves behind for some others.
EPSILON = 1e-4  # It is added to the model's own.
ROPE_BASE = 0.8  # Times the model's own.
TOP_K, TOP_P = 40, 0.95  # Of the filters that servers apply by default, these cut least.

# What reports call each one, by the name under which a golden stores it.
CANARIES = {
    "weights": "4-bit weights",
    "slot": "one lost cache slot",
    "window": "a lost window",
    "positions": "positions off by one",
    "temperature": f"a temperature of {TEMPERATURE}",
    "experts": "two swapped experts",
    "layer": f"one layer scaled by {LAYER_SCALE}",
    "attention": f"an attention scale {ATTENTION_SCALE - 1:.0%} too large",
    "epsilon": "a norm epsilon 1e-4 too large",
    "rope": f"a rope base {1 - ROPE_BASE:.0%} too small",
    # These need no room in a golden, as they follow from its rows and its other canaries.
    "blocks": "a lost slot at block boundaries only",
    "request": "a wrong cache in one request",
    "repetition": f"a repetition penalty of {PENALTY}",
    "presence": f"a presence penalty of {PRESENCE}",
    "leaked repetition": f"a repetition penalty of {LEAKED} in a quarter of the requests",
    "leaked temperature": f"a temperature of {LEAKED} in a quarter of the requests",
    "truncation": f"a softmax of the best {TOP_K} tokens alone",
    "nucleus": f"a softmax of the tokens within a top_p of {TOP_P} alone",
}

# Only a long sequence shows these. Each is under the key of a golden's `meta` that has its length.
LENGTH_CANARIES = {
    "sliding_window": "a fault in the sliding window of {:,} tokens",
    "unscaled_context": "a fault in the rope scaling beyond {:,} tokens",
}


def is_gross(canary: str, precision: Precision) -> bool:
    """Whether a check that would pass this fault shows nothing worth calling a pass."""
    return canary == "window" or (canary == "weights" and precision.weights != INT4_BLOCKS)
