"""`replay`: checking the options and loading the model. Only a call of it imports torch."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.limits import as_slack
from tenspan.testing.diffing.names import MODEL_OUTPUT, Renaming, Selection
from tenspan.testing.diffing.result import Diff
from tenspan.testing.reference.libraries import import_torch
from tenspan.testing.reference.loading import load_model


def replay(
    model: Any,
    actual: object,
    *,
    inputs: object = None,
    precision: object = None,
    map: str | Iterable[str] | Mapping[str, str] | None = None,
    only: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    progress: Callable[[int, int, str], object] | None = None,
    slack: float = 1,
    dtype: object = None,
    shape: object = None,
    allow_pickle: bool = False,
    device: object = None,
    trust_remote_code: bool = False,
) -> Diff:
    """Finds every faulty tensor in a port's dump, by running the model on the port's own values.

    `model` is a torch module, which is left as it was, or a Hugging Face name or folder, which is
    loaded on `device`, with its own code only if `trust_remote_code`. `actual` is anything that
    `diff` takes. `inputs` is a tensor, a tuple of arguments or a dict of keywords. A `Trace`
    remembers its own. The result is a `Diff`.

    At each tensor that the port dumped, the model's value is compared and then replaced by the
    port's, so no error is handed on. The limits come from twins of the model that compute in
    `precision` and are fed the same way. That is by default the dump's dtype, and may be `"fp32"`,
    `"fp16"`, `"bf16"`, `"w8a16"`, `"w8a8"`, `"fp8"` or `"w4a16"`. `slack` multiplies the limits.

    Names that are not the model's are matched by value, so `map` is seldom needed. The other
    options are those of `diff`.
    """
    torch = import_torch()
    from tenspan.testing.replaying import calls, stated, verdict
    from tenspan.testing.replaying.reference import Reference

    options = verdict.Options(
        None if precision is None else stated.as_stated(precision),
        as_slack(slack),
        Renaming(map),
        Selection.of(only, exclude),
        progress,
    )
    is_named = isinstance(model, str | os.PathLike)
    if not is_named and not isinstance(model, torch.nn.Module):
        raise TypeError(
            "the model must be a torch module, or a Hugging Face name or folder, not a "
            f"{type(model).__name__}; to compare two dumps, use diff"
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a scripted model hides its modules' outputs; pass the plain torch module")
    if not is_named and device is not None:
        raise ValueError("device is for a model that is loaded by name; move yours with .to()")
    dump = Dump(actual, "actual", dtype, shape, allow_pickle)
    if not dump.names:
        raise ValueError(f"{dump.label} holds no tensors")
    own_inputs = dump.inputs_of_model() if inputs is None else None
    if inputs is None and own_inputs is None:
        raise ValueError(
            f"{dump.label} does not remember what the model was called with: pass inputs= "
            "(--prompt or --tokens), or record it with Trace.watch"
        )
    label = os.fspath(model) if is_named else type(model).__name__
    if is_named:
        model = load_model(label, torch.float32, device or "cpu", trust_remote_code, as_saved=True)
    prefix = _dropped_prefix(model, dump)
    if prefix and MODEL_OUTPUT in dump.names:
        model, prefix = model.base_model, None
    if own_inputs is None:
        takes_tokens = getattr(model, "main_input_name", None) == "input_ids"
        made = [calls.Call.given(inputs, takes_tokens)]
    else:
        made = calls.remembered(own_inputs, dump.label)
    reference = Reference(model, made, label)
    if prefix:
        reference.drop_prefix(prefix)
    return verdict.replayed(reference, dump, options, own_inputs is not None)


def _dropped_prefix(model: Any, dump: Dump) -> str | None:
    """The name of the model without its head, if the dump's names are from inside that."""
    base = getattr(model, "base_model", model)
    whole, inner = ({name for name, _ in each.named_modules()} for each in (model, base))
    is_inner = len(inner & dump.names) > max(len(whole & dump.names), len(dump.names) / 4)
    return next(n for n, part in model.named_modules() if part is base) if is_inner else None
