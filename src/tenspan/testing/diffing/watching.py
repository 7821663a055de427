"""Seeing the input and output of each module of a torch model, however the module is called."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tenspan.testing.diffing.names import MODEL_OUTPUT

_WRAPPED = "_orig_mod"  # torch.compile's wrapper keeps the model under this name.

Before = Callable[[tuple[Any, ...], dict[str, Any]], object]
After = Callable[[Any], Any]  # It may return another output, to replace the module's.


def named_parts(model: Any) -> list[tuple[str, Any]]:
    """The submodules and then the model, named as if nothing were compiled."""
    (_, root), *submodules = (
        (".".join(step for step in name.split(".") if step != _WRAPPED), module)
        for name, module in model.named_modules()
        if _WRAPPED not in dict(module.named_children())
    )
    return [*submodules, (MODEL_OUTPUT if submodules else type(root).__name__, root)]


@contextlib.contextmanager
def watching(module: Any, after: After, before: Before | None = None) -> Iterator[None]:
    """Within the block, passes `module`'s arguments to `before`, and its output to `after`.

    A hook sees what earlier hooks made of the output, but torch runs none on a call of `forward`
    itself. So `forward` is wrapped too, which also makes torch.compile drop code that has no hooks.
    """
    if isinstance(module, sys.modules["torch"].jit.ScriptModule):
        raise TypeError(
            "TorchScript runs no hooks, so it cannot be watched: use the model from before "
            "torch.jit, or record its outputs with Trace.add"
        )
    watcher = _Watcher(module.forward, before, after)
    own_forward = vars(module).get("forward")
    before_call = _uncompiled(watcher.before_call)
    with (
        module.register_forward_pre_hook(before_call, prepend=True, with_kwargs=True),
        module.register_forward_hook(_uncompiled(watcher.after_call)),
    ):
        # A partial, unlike a closure, follows the module into a deep copy.
        wrapper = functools.partial(_uncompiled(_Watcher.forward, recursive=False), watcher)
        vars(module)["forward"] = functools.update_wrapper(wrapper, module.forward)
        try:
            yield
        finally:
            if own_forward is None:
                vars(module).pop("forward", None)
            else:
                vars(module)["forward"] = own_forward


@contextlib.contextmanager
def without_nesting(model: Any) -> Iterator[None]:
    """torch's own encoder would give its layers ragged tensors, which no other engine's match."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if vars(module).get("use_nested_tensor"):
                undo.callback(setattr, module, "use_nested_tensor", True)
                module.use_nested_tensor = False
        yield


class _Watcher:
    def __init__(self, forward: Callable[..., object], before: Before | None, after: After) -> None:
        self._forward, self._before, self._after = forward, before, after
        self._hooked_threads: set[int] = set()  # A hook will see these threads' next outputs.

    def before_call(self, _module: object, arguments: Any, keywords: Any) -> None:
        self._hooked_threads.add(threading.get_ident())
        if self._before is not None:
            self._before(arguments, keywords)

    def forward(self, /, *arguments: object, **keywords: object) -> object:
        is_hooked = threading.get_ident() in self._hooked_threads
        self._hooked_threads.discard(threading.get_ident())
        if not is_hooked and self._before is not None:
            _uncompiled(self._before)(arguments, keywords)
        output = self._forward(*arguments, **keywords)
        replacement = None if is_hooked else _uncompiled(self._after)(output)
        return output if replacement is None else replacement

    def after_call(self, _module: object, _inputs: object, output: object) -> object:
        return self._after(output)


def _uncompiled(function: Callable[..., Any], *, recursive: bool = True) -> Callable[..., Any]:
    """`function`, which torch.compile will call and not trace."""
    if "torch._dynamo" not in sys.modules:  # Nothing is compiled, and the import takes seconds.
        return function
    plain: Callable[..., Any] = sys.modules["torch"].compiler.disable(function, recursive=recursive)
    return plain
