"""Seeing the output of each module of a torch model, however the module is called."""

import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tenspan.interop.with_torch import is_torch_tensor
from tenspan.testing.diffing.names import MODEL_OUTPUT

_WRAPPED = "_orig_mod"  # torch.compile's wrapper keeps the model under this name.

Recorder = Callable[[str, object], object]


def named_parts(model: Any) -> list[tuple[str, Any]]:
    """The submodules and then the model, named as if nothing were compiled."""
    (_, root), *submodules = (
        (".".join(step for step in name.split(".") if step != _WRAPPED), module)
        for name, module in model.named_modules()
        if _WRAPPED not in dict(module.named_children())
    )
    return [*submodules, (MODEL_OUTPUT if submodules else type(root).__name__, root)]


@contextlib.contextmanager
def watching(name: str, module: Any, record: Recorder) -> Iterator[None]:
    """Within the block, passes each tensor that `module` returns to `record`, with its name.

    A hook sees what earlier hooks made of the output, but torch runs none on a call of `forward`
    itself. So `forward` is wrapped too, which also makes torch.compile drop code that has no hooks.
    """
    watcher = _Watcher(name, module.forward, record)
    own_forward = vars(module).get("forward")
    with (
        module.register_forward_pre_hook(_uncompiled(watcher.before_call)),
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


class _Watcher:
    def __init__(self, name: str, forward: Callable[..., object], record: Recorder) -> None:
        self._name, self._forward, self._record = name, forward, record
        self._hooked_threads: set[int] = set()  # A hook will see these threads' next outputs.

    def before_call(self, _module: object, _inputs: object) -> None:
        self._hooked_threads.add(threading.get_ident())

    def forward(self, /, *arguments: object, **keywords: object) -> object:
        is_hooked = threading.get_ident() in self._hooked_threads
        self._hooked_threads.discard(threading.get_ident())
        output = self._forward(*arguments, **keywords)
        if not is_hooked:
            _uncompiled(self.after_call)(None, None, output)
        return output

    def after_call(self, _module: object, _inputs: object, output: object) -> None:
        for number, (place, t) in enumerate(_tensors_in(output)):
            self._record(self._name + place if number else self._name, t)


def _uncompiled(function: Callable[..., Any], *, recursive: bool = True) -> Callable[..., Any]:
    """`function`, which torch.compile will call and not trace."""
    if "torch._dynamo" not in sys.modules:  # Nothing is compiled, and the import takes seconds.
        return function
    plain: Callable[..., Any] = sys.modules["torch"].compiler.disable(function, recursive=recursive)
    return plain


def _tensors_in(output: object, place: str = "") -> Iterator[tuple[str, object]]:
    parts: Iterable[tuple[object, object]] = ()
    if is_torch_tensor(output):
        yield place, output
    elif isinstance(output, Mapping):
        parts = output.items()
    elif isinstance(output, tuple | list):
        parts = enumerate(output)
    elif dataclasses.is_dataclass(output):
        parts = ((field.name, getattr(output, field.name)) for field in dataclasses.fields(output))
    for key, part in parts:
        yield from _tensors_in(part, f"{place}:{key}")
