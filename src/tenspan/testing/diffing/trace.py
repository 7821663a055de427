"""Recording a model's activations in the order in which they are computed."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from tenspan.interop.intake import asarray
from tenspan.io.files import save
from tenspan.tensor import Tensor
from tenspan.testing.diffing.inputs import METADATA_KEY, WHOLE, Call, Inputs, is_transformers_model
from tenspan.testing.diffing.names import MODEL_OUTPUT, Globs, numbered, one_or_several
from tenspan.testing.diffing.outputs import named_outputs, unrecorded_outputs
from tenspan.testing.diffing.watching import named_parts, watching, without_nesting


class Trace(Mapping[str, Tensor]):
    """Names to host copies of tensors, in the order in which they were added."""

    __module__ = "tenspan.testing"

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._uses: dict[str, int] = {}
        self._inputs = Inputs()

    def add(self, name: str, t: object, *, stream: object = None) -> str:
        """Copies `t` now, and returns the name that it got: `name`, then `name#2`, `name#3`, ..."""
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a string, not {type(name).__name__}")
        try:
            copy = asarray(t, device="cpu", copy=True, stream=stream).as_readonly()
        except ValueError as error:
            if isinstance(t, tuple | list):
                error.add_note(f"{name!r} is not one tensor: add each of its parts by itself")
            raise
        use = self._uses.get(name, 0) + 1
        # setdefault claims a name in one step, so two threads cannot both take it.
        while self._tensors.setdefault(given := numbered(name, use), copy) is not copy:
            use += 1
        self._uses[name] = use
        return given

    @contextlib.contextmanager
    def watch(
        self, torch_module: Any, *, only: str | Iterable[str] | None = None
    ) -> Iterator[Self]:
        """Inside `with`, records the outputs of a torch model and its submodules in this trace.

        Each submodule's output has its name, and the model's is `<output>`. Of several outputs, the
        first tensor takes that name, and the others add their place or key, as in `attn:1`. A model
        without submodules goes by the name of its class. `only` is a glob, or several, for the
        names of those to record. The trace also remembers the model's inputs, for `replay`.
        """
        if not hasattr(torch_module, "named_modules"):
            kind = type(torch_module).__name__
            raise TypeError(f"watch takes a torch module, not a {kind}; use add")
        parts = named_parts(torch_module)
        globs = Globs(one_or_several(only))
        wanted = [(name, part) for name, part in parts if globs.select([name])]
        if not wanted:
            raise ValueError(
                f"only={list(globs)} matches no submodule; one is named {parts[0][0]!r}"
            )
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(without_nesting(torch_module))
            for name, part in wanted:
                hooks.enter_context(watching(part, functools.partial(self._add_outputs, name)))
            inner = [each for each in parts[:-1] if is_transformers_model(each[1])]
            for name, part in (*inner, (WHOLE, parts[-1][1])):
                after = functools.partial(self._end_call, name)
                before = functools.partial(self._add_call, name, part)
                hooks.enter_context(watching(part, after, before))
            yield self
        if parts[-1][0] not in self._tensors:
            self._inputs.add_unrecorded([parts[-1][0]])

    def _add_call(self, name: str, module: Any, arguments: Any, keywords: Any) -> None:
        self._inputs.add_call(module, Call(name, self._last_name(), arguments, keywords))

    def _end_call(self, name: str, output: object) -> None:
        self._inputs.add_output(name, output, self._last_name())

    def _last_name(self) -> str | None:
        return next(reversed(self._tensors), None)

    def _add_outputs(self, name: str, output: object) -> None:
        if name == MODEL_OUTPUT:
            self._inputs.add_unrecorded(unrecorded_outputs(output))
        for full_name, t in named_outputs(name, output):
            try:
                self.add(full_name, t.dequantize() if t.is_quantized else t)
            except BufferError as error:
                raise BufferError(
                    f"cannot record {full_name!r}, so leave it out with only=: {error}"
                ) from error

    def save(
        self, path: str | os.PathLike[str], *, metadata: Mapping[str, str] | None = None
    ) -> None:
        """Writes `.safetensors` or `.npz`, in order. `metadata` maps strings to strings.

        The inputs of a watched model are saved too, under the key `tenspan.inputs`.
        """
        tensors: dict[str, object] = dict(self._tensors)
        if self._inputs and isinstance(metadata, Mapping | None):
            text, large = self._inputs.stored()
            tensors, metadata = tensors | large, {**(metadata or {}), METADATA_KEY: text}
        save(path, tensors, metadata=metadata)

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name].as_readonly()  # a handle that the caller may release

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._tensors))

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<tenspan.testing.Trace, {len(self)} tensors>"
