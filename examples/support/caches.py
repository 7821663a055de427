"""Passing a KV cache to a transformers model, in any release."""

import inspect


def with_cache(model, cache):
    """transformers renamed this keyword, and a release that lacks it ignores it in silence."""
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if is_renamed else "past_key_values": cache}
