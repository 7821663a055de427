"""Running the model, or a twin of it, while its outputs are looked at and replaced."""

import collections
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

from tenspan.interop.intake import asarray
from tenspan.testing.diffing.inputs import cache_in
from tenspan.testing.diffing.names import numbered
from tenspan.testing.diffing.outputs import named_outputs, tensors_in
from tenspan.testing.diffing.watching import named_parts, watching, without_nesting
from tenspan.testing.masks import padding_in
from tenspan.testing.precisions import PRECISIONS, Precision
from tenspan.testing.reference.borrowing import borrowed
from tenspan.testing.reference.computed import unrounded_frequencies
from tenspan.testing.reference.positions import is_frequency
from tenspan.testing.reference.precision import full_precision
from tenspan.testing.reference.twins import Twin
from tenspan.testing.replaying.calls import Call
from tenspan.testing.replaying.layouts import Batch

# It gets the tensors that one module returned, by name, and returns those to replace.
Visit = Callable[[dict[str, Any]], dict[str, Any]]


class Reference:
    """A model with its inputs. No run changes either."""

    def __init__(self, model: Any, calls: Sequence[Call], label: str) -> None:
        self.model, self._calls, self.label = model, calls, label
        self.tokens = sum(ids.shape[-1] for call in calls if (ids := call.token_ids()) is not None)
        self.parts = dict(named_parts(model))
        weights = [t for t in model.parameters() if t.is_floating_point()]
        self._device = next((t.device for t in weights if not t.is_meta), torch.device("cpu"))
        self._is_narrow = any(t.itemsize < 4 for t in weights)
        is_double = bool(weights) and all(t.itemsize == 8 for t in weights)
        self._dtype = torch.float64 if is_double else torch.float32
        self.frequencies = unrounded_frequencies(model)
        self._config = getattr(model, "config", None)
        self._call = calls[0]
        # The modules that multiply by a matrix, counted as they finish in the current run.
        self.products = 0
        self._changing: list[tuple[Any, str]] | None = None

    def drop_prefix(self, prefix: str) -> None:
        """Names the modules inside `prefix` as that module itself does."""
        self.parts = {name.removeprefix(f"{prefix}."): part for name, part in self.parts.items()}

    def round_frequencies(self, dtype: Any) -> None:
        self.frequencies = {
            module: {name: t.to(dtype).float() for name, t in buffers.items()}
            for module, buffers in self.frequencies.items()
        }

    def batch(self, name: str) -> Batch:
        """What the current call says of the tokens in the output called `name`."""
        is_decoder = getattr(self._config, "is_encoder_decoder", False) and "encoder" not in name
        mask = self._call.keywords.get("decoder_" * is_decoder + "attention_mask")
        ids = self._call.keywords.get("decoder_input_ids") if is_decoder else self._call.token_ids()
        is_pad = None
        if isinstance(mask, torch.Tensor):
            values = np.asarray(asarray(mask, device="cpu"))
            shape = None if ids is None else tuple(ids.shape[:2])
            is_pad = padding_in(values, shape, cache_grows=self._call.has_growing_cache)
        real = torch.from_numpy(~is_pad) if is_pad is not None and is_pad.any() else None
        return Batch(real, getattr(self._config, "vocab_size", None))

    def run(
        self,
        visit: Visit,
        precision: Precision | None = None,
        *,
        fused: bool = True,
        observer: Any = None,
    ) -> None:
        """In `precision` as a twin, or else exactly. The `observer` sees each of torch's calls."""
        if precision is None and self._is_narrow:
            precision = PRECISIONS["fp32"]
        dtype = self._dtype if precision is None else getattr(torch, precision.dtype)
        uses: collections.Counter[str] = collections.Counter()
        self.products = 0
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(full_precision(self._device))
            stack.enter_context(torch.random.fork_rng(devices=[]))
            stack.enter_context(borrowed(self.model, self.frequencies, None))
            stack.enter_context(without_nesting(self.model))
            stack.enter_context(self._state_kept(dtype))
            for name, part in self.parts.items():
                after = functools.partial(self._after, visit, uses, name, has_matrix(part))
                stack.enter_context(watching(part, after))
            cache = None
            for call in self._calls:
                self._call = call
                arguments, keywords = call.made(self._device, dtype, cache)
                twin = precision and Twin(self.model, precision, fused=fused)
                with twin or contextlib.nullcontext(), observer or contextlib.nullcontext():
                    output = self._called(arguments, keywords, twin)
                cache = cache_in(output)
                del output

    def _called(self, arguments: Any, keywords: Any, twin: Twin | None) -> Any:
        try:
            return self.model(*arguments, **keywords)
        except (RuntimeError, IndexError, TypeError) as error:
            who = self.label if twin is None else f"{self.label}, in another dtype,"
            raise ValueError(f"{who} cannot run on these inputs: {error}") from error

    def _after(
        self, visit: Visit, uses: collections.Counter[str], name: str, is_product: bool, output: Any
    ) -> Any:
        with torch._C.DisableTorchFunction():
            self.products += is_product
            outputs = {}
            for full_name, t in named_outputs(name, output):
                uses[full_name] += 1
                outputs[numbered(full_name, uses[full_name])] = t
            found = visit(outputs)
            replacements = {id(outputs[each]): t for each, t in found.items()}
            return _with_replaced(output, replacements) if replacements else None

    @contextlib.contextmanager
    def _state_kept(self, dtype: Any) -> Iterator[None]:
        """A forward pass may write to a buffer or keep a tensor, as a home-made KV cache does."""
        modules = list(self.parts.values())
        if self._changing is None:
            self._changing = [(part, name) for part in modules for name in part._buffers]
        before = [(part, dict(vars(part)), dict(part._buffers)) for part in modules]
        copies = {}
        for part, name in self._changing:
            if (buffer := part._buffers.get(name)) is not None:
                with torch.inference_mode(False):
                    is_rounded = buffer.is_floating_point() and not is_frequency(name)
                    own = buffer.to(dtype if is_rounded else buffer.dtype, copy=True)
                part._buffers[name] = own
                copies[part, name] = own, own._version
        # Such a table rescales its own rows as they are looked up.
        tables = [(part, part.weight.data) for part in modules if getattr(part, "max_norm", None)]
        try:
            for table, weight in tables:
                table.weight.data = weight.clone()
            yield
            # Only the first run needs to copy those that stay as they are.
            self._changing = [key for key, (t, version) in copies.items() if t._version != version]
        finally:
            for table, weight in tables:
                table.weight.data = weight
            for part, attributes, buffers in before:
                # Other new attributes may describe hooks that were set up on first use.
                for name in vars(part).keys() - attributes.keys():
                    if any(tensors_in(vars(part)[name])):
                        del vars(part)[name]
                vars(part).update(attributes)
                part._buffers.clear()
                part._buffers.update(buffers)


def has_matrix(module: Any) -> bool:
    is_table = isinstance(module, torch.nn.Embedding)
    return not is_table and any(t.ndim > 1 for t in module.parameters(recurse=False))


def _with_replaced(output: Any, replacements: Mapping[int, Any]) -> Any:
    """`output` in containers of the same kinds, with other tensors."""
    again = functools.partial(_with_replaced, replacements=replacements)
    if isinstance(output, torch.Tensor):
        return replacements.get(id(output), output)
    if isinstance(output, MutableMapping):
        mapping = copy.copy(output)
        for key, part in output.items():
            mapping[key] = again(part)
        return mapping
    if isinstance(output, tuple | list):
        parts = [*map(again, output)]
        return getattr(type(output), "_make", type(output))(parts)
    if dataclasses.is_dataclass(output):
        record = copy.copy(output)
        for field in dataclasses.fields(output):
            object.__setattr__(record, field.name, again(getattr(output, field.name)))
        return record
    return output
