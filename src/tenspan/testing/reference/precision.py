"""Making a model compute in the dtype that was asked for, whatever the process has set."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from tenspan.testing.reference.computed import unrounded_tensors
from tenspan.testing.reference.libraries import import_torch
from tenspan.testing.reference.positions import is_frequency

DTYPES = ("float32", "float16", "bfloat16", "float64")


def converted(model: Any, dtype: Any, device: Any) -> Any:
    """`model` as loading it in `dtype` on `device` would give it: itself, or else a copy.

    `model.to(dtype)` would also round what loading keeps in float32.
    """
    torch = import_torch()
    is_quantized = getattr(model, "is_quantized", False)
    # A 16-bit model may keep some weights wider, but a float32 one must have none narrower.
    has_narrower = not is_quantized and any(
        weight.is_floating_point() and weight.itemsize < dtype.itemsize
        for weight in model.parameters()
    )
    is_final = is_quantized or (model.dtype == dtype and dtype.itemsize < 4)
    unrounded = {} if is_final else unrounded_tensors(model)
    if model.dtype == dtype and model.device == device and not (has_narrower or unrounded):
        return model
    if any(weight.is_meta for weight in model.parameters()):
        raise ValueError(
            f"an offloaded model cannot be converted: load it in {dtype} on one device, "
            "or pass its folder"
        )
    if is_quantized:
        raise ValueError(
            f"a quantised model cannot be converted: pass its own dtype ({model.dtype}) and "
            f"device ({model.device}), or the original, unquantised model"
        )

    kept_wide = _kept_in_float32(model, dtype)

    def moved(name: str, tensor: Any) -> Any:
        values = unrounded.get(id(tensor), tensor).detach()
        if not _is_rounded(name, tensor):
            return values.to(device)
        return values.to(device, torch.float32 if _is_in(name, kept_wide) else dtype)

    # With these in its memo, deepcopy makes no copy of the weights in their old dtype.
    memo = {id(buffer): moved(name, buffer) for name, buffer in model.named_buffers()}
    for name, weight in model.named_parameters():
        memo[id(weight)] = torch.nn.Parameter(moved(name, weight), requires_grad=False)
    for attributes in map(vars, model.modules()):
        plain = (t for t in attributes.values() if id(t) in unrounded and id(t) not in memo)
        memo |= {id(t): unrounded[id(t)].to(t.device) for t in plain}
    from tenspan.testing.reference.copying import copied

    return copied(model, memo)


def narrowed_tensors(model: Any, dtype: Any) -> list[Any]:
    """The weights and buffers that loading `model` in `dtype` would give that dtype."""
    kept_wide = _kept_in_float32(model, dtype)
    named = itertools.chain(model.named_parameters(), model.named_buffers())
    return [t for name, t in named if _is_rounded(name, t) and not _is_in(name, kept_wide)]


def _is_rounded(name: str, tensor: Any) -> bool:
    return bool(tensor.is_floating_point()) and not is_frequency(name)


def _is_in(name: str, layers: set[str]) -> bool:
    return any(f".{layer}." in f".{name}." for layer in layers)


def _kept_in_float32(model: Any, dtype: Any) -> set[str]:
    """The layers that a model's class declares too sensitive for `dtype`, such as T5's `wo`."""
    declarations = ["_keep_in_fp32_modules_strict"] if dtype.itemsize < 4 else []
    if dtype == import_torch().float16:
        declarations.append("_keep_in_fp32_modules")
    return {part for name in declarations for part in getattr(model, name, None) or ()}


@contextlib.contextmanager
def full_precision(device: Any) -> Iterator[None]:
    """Turns off autocast, TF32 and a narrower default dtype, and restores them afterwards."""
    torch = import_torch()
    backends = torch.backends
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.autocast(device.type, enabled=False))
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)

        # torch 2.9 added a switch for each kind of operation, beside the older, global ones.
        switches = []
        if hasattr(backends, "fp32_precision"):
            cudnn, mkldnn = backends.cudnn, backends.mkldnn
            switches = [backends.cuda.matmul, cudnn.conv, mkldnn.matmul, mkldnn.conv]
        else:
            undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for switch in switches:
            undo.callback(_restore_switch, switch, switch.fp32_precision)
            switch.fp32_precision = "ieee"
        # This comes last, as reading it raises while a newer switch allows less precision.
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield


def _restore_switch(switch: Any, value: str) -> None:
    """A switch that inherited its value must go on following its parent."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != value:
        switch.fp32_precision = value
