"""Running a float32 model as an engine of a coarser precision would, without copying its weights.

The activations really have the twin's dtype, so the model's own code decides what stays in float32.
Each weight is rounded when it is used, and products are accumulated in float32, as on a GPU.
This module imports torch, so import it only where a model runs.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tenspan.testing.precisions import INT8_BLOCKS, Precision, Quantization
from tenspan.testing.reference.precision import narrowed_tensors

# Given the numbers of queries and keys, it says which keys to hide from which queries.
Hidden = Callable[[int, int], Any]

_PIECE_ELEMENTS = 1 << 18  # A piece of a weight stays in the CPU's cache while it is rounded.
_SLAB_ELEMENTS = 1 << 22  # This much of a weight, or of the attention scores, exists at a time.
_GPU_SCALE = 16
_LEAST_MATRIX = 32  # A narrower weight is a filter or a state's decay, and stays unquantised.
_LARGEST = {"int8": 127, "int4": 7, "e4m3": 448}

_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "baddbmm", "addmm", "einsum", "conv1d", "conv2d"}
_NORMS = {"layer_norm", "rms_norm", "group_norm", "batch_norm", "instance_norm"}
_ROTATIONS = {"cos", "sin", "polar"}
_SHAPE_QUERIES = {"size", "dim", "numel", "stride", "data_ptr", "is_floating_point", "__len__"}
_HOOK_METHODS = ("pre_forward", "post_forward")
_TRANSPOSES = {"t", "transpose", "T", "mT"}


class _Tensors:
    """Some of a model's tensors. An offloaded one is made anew for each use, in the same shape."""

    def __init__(self, tensors: list[Any]) -> None:
        self._held = {id(t): t for t in tensors}
        self._offloaded = {t.shape for t in tensors if t.is_meta}

    def __contains__(self, t: Any) -> bool:
        is_loaded = bool(self._offloaded) and isinstance(t, torch.nn.Parameter)
        return id(t) in self._held or (is_loaded and t.shape in self._offloaded)


class Twin(TorchFunctionMode):  # type: ignore[misc]
    """While it is active, `model` computes in `precision`.

    Fused attention keeps its scores in float32, and eager attention rounds them. `hidden` plants a
    fault in the attention, and `attended` says whether the model had any. `routings` counts its
    choices of the best few experts, and in choice number `swapped`, two experts change places.
    `has_experts` also counts a router that takes one best expert at a time, as Phi-3.5-MoE's does.
    """

    def __init__(
        self,
        model: Any,
        precision: Precision,
        *,
        fused: bool,
        hidden: Hidden | None = None,
        swapped: int | None = None,
    ) -> None:
        super().__init__()
        self._precision, self._fused, self._hidden = precision, fused, hidden
        self._dtype = getattr(torch, precision.dtype)
        self._weights = _Tensors(narrowed_tensors(model, self._dtype))
        self._tables = _Tensors([t.weight for t in _tables(model) if hasattr(t, "weight")])
        self._swapped, self.attended, self.routings = swapped, False, 0
        self._experts, self.has_experts = _expert_counts(model), False
        self._hooks = [module._hf_hook for module in model.modules() if hasattr(module, "_hf_hook")]

    def __enter__(self) -> "Twin":
        # accelerate's hooks fetch offloaded weights, and would store them back rounded.
        for hook, name in itertools.product(self._hooks, _HOOK_METHODS):
            setattr(hook, name, functools.partial(_unobserved, getattr(hook, name)))
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for hook, name in itertools.product(self._hooks, _HOOK_METHODS):
            vars(hook).pop(name, None)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        is_weight = bool(args) and args[0] in self._weights
        if name == "__get__":
            name = func.__self__.__name__
            if not is_weight or name not in ("dtype", "data", *_TRANSPOSES):
                return func(*args)
            if name == "dtype":
                return self._dtype
        if name in _SHAPE_QUERIES:
            return func(*args, **kwargs)
        if is_weight and name == "__getitem__":
            return self._selected(func(*args), args[0])
        if name == "embedding" and args[1] in self._weights:
            return self._embedded(func(*args, **kwargs), args[1])
        if name == "linear" and len(args) > 1 and self._is_narrow(args[1]):
            return self._linear(*args, **kwargs)
        if name == "addmm" and not kwargs and self._is_narrow(args[2]):  # GPT-2's layers
            return self._linear(args[1], args[2].T, args[0], args[2] in self._weights)

        args, kwargs = self._rounded(args), self._rounded(kwargs)
        if name in _ROTATIONS and args and not self._fused and self._dtype != torch.bfloat16:
            # Engines round their rotary angles differently, which outweighs all but the coarsest
            # dtype's own rounding at late positions.
            args = (*args[:-1], args[-1] * 3 * (1 / 3))
        if name in ("scatter", "scatter_") and torch.is_tensor(args[-1]):
            args = (*args[:-1], args[-1].to(args[0].dtype))  # Fused scores are still in float32.
        self.routings += name == "topk"
        if name in ("max", "argmax") and 1 < getattr(args[0], "ndim", 0) < 4:
            self.has_experts |= args[0].is_floating_point() and args[0].shape[-1] in self._experts
        self.has_experts |= name == "topk"
        if name == "topk" and self.routings == self._swapped:
            values, chosen = func(*args, **kwargs)
            return torch.return_types.topk((values, torch.where(chosen < 2, 1 - chosen, chosen)))
        self.attended |= is_attention(name, args)
        if name == "scaled_dot_product_attention":
            return self._attention(*args, **kwargs)
        if is_attention(name, args) and self._hidden is not None:
            args = (self._with_hidden(args[0]), *args[1:])
        elif name in _PRODUCTS or name in _NORMS or name.endswith("grouped_mm"):
            return self._in_float32(func, name, args, kwargs)
        return func(*args, **kwargs)

    def _is_narrow(self, t: Any) -> bool:
        return t in self._weights or t.dtype == self._dtype

    def _rounded(self, arguments: Any) -> Any:
        """Weights among the arguments, as an engine of this precision would hold them."""
        if isinstance(arguments, torch.Tensor):
            is_weight = arguments in self._weights
            return self._selected(arguments, arguments) if is_weight else arguments
        if type(arguments) in (tuple, list):
            return type(arguments)(map(self._rounded, arguments))
        if type(arguments) is dict:
            return {name: self._rounded(value) for name, value in arguments.items()}
        return arguments

    def _selected(self, part: Any, weight: Any) -> Any:
        # A mixture of experts keeps its matrices in one tensor, with an axis for the expert.
        # A part of a single matrix is a lookup, such as that of a position.
        is_matrix = part.ndim > 1 and (weight.ndim == 3 or (weight.ndim == 2 and part is weight))
        if is_matrix and min(weight.shape[-2:]) >= _LEAST_MATRIX and self._precision.weights:
            part = quantized(part, self._precision.weights)
        return part.to(self._dtype)

    def _embedded(self, rows: Any, table: Any) -> Any:
        if self._precision.weights and table in self._tables:
            rows = quantized(rows, INT8_BLOCKS)
        return rows.to(self._dtype)

    def _linear(self, x: Any, weight: Any, bias: Any = None, is_weight: bool = False) -> Any:
        weights, inputs = self._precision.weights, self._precision.inputs
        if weight in self._tables:
            # No real format gives the output layer fewer than about 8 bits of an integer.
            weights, inputs = weights and INT8_BLOCKS, inputs if inputs == INT8_BLOCKS else None
        elif not (is_weight or weight in self._weights):
            weights = None  # It was rounded when it was selected.
        x = x.to(self._dtype).float()
        x = x if inputs is None else quantized(x, inputs)
        bias = None if bias is None else bias.to(self._dtype).float()
        out = x.new_empty((*x.shape[:-1], len(weight)), dtype=self._dtype)
        # A slab's product with a long input must not be larger than the slab may be.
        tokens, width = math.prod(x.shape[:-1]), x.shape[-1]
        for rows in _pieces(weight, _SLAB_ELEMENTS * width // max(tokens, width)):
            slab = self._rounded_slab(weight[rows], weights)
            out[..., rows] = self._product(x, slab, None if bias is None else bias[rows])
        return out

    def _rounded_slab(self, slab: Any, weights: Quantization | None) -> Any:
        if weights is None and self._dtype == torch.float32:
            return slab.float()
        rounded = torch.empty_like(slab, dtype=torch.float32)
        # GPT-2's weights are transposed. Their rows can stay whole only if they are quantised.
        is_turned = weights is None and slab.stride(1) != 1
        source, target = (slab.T, rounded.T) if is_turned else (slab, rounded)
        for rows in _pieces(source, _PIECE_ELEMENTS):
            piece = source[rows]
            target[rows] = piece.to(self._dtype) if weights is None else quantized(piece, weights)
        return rounded

    def _product(self, x: Any, weight: Any, bias: Any) -> Any:
        if self._precision.name != "fp32":
            if x.is_cpu and x.numel() and torch.backends.mkldnn.is_available():
                # oneDNN is twice as fast as the default BLAS on AMD's processors.
                return functional.linear(x.contiguous().to_mkldnn(), weight, bias).to_dense()
            return functional.linear(x, weight, bias)
        # Two engines in float32 differ only in the order of their sums.
        half = x.shape[-1] // (2 if self._fused else 3)
        late = functional.linear(x[..., half:], weight[:, half:], bias)
        return late + functional.linear(x[..., :half], weight[:, :half])

    def _in_float32(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        dtypes = []

        def widened(t: Any) -> Any:
            dtypes.append(t.dtype)
            return t.float() if t.dtype == self._dtype else t

        wide_args, wide_kwargs = tree_map_only(torch.Tensor, widened, (args, kwargs))
        result = func(*wide_args, **wide_kwargs)
        # Where a model spells out its attention, fusing it means leaving these products unrounded.
        is_scores = self._fused and name in _PRODUCTS and result.ndim == 4
        is_narrow = dtypes[0] == self._dtype if name in _NORMS else self._dtype in dtypes
        return result.to(self._dtype) if is_narrow and not is_scores else result

    def _attention(
        self,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        dtype, queries, keys = query.dtype, query.shape[-2], key.shape[-2]
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        query, key, value = query.float(), key.float(), value.float()
        if enable_gqa:
            groups = query.shape[-3] // key.shape[-3]
            key, value = (t.repeat_interleave(groups, -3) for t in (key, value))
        attend = functools.partial(functional.scaled_dot_product_attention, scale=scale)
        if self._fused and attn_mask is None and self._hidden is None:
            return attend(query, key, value, is_causal=is_causal).to(dtype)

        bias = query.new_zeros((queries, keys), dtype=torch.float32)
        least = torch.finfo(torch.float32).min  # With -inf, a row of padding would give NaNs.
        if is_causal:
            bias.masked_fill_(torch.ones_like(bias, dtype=torch.bool).triu(1), least)
        if attn_mask is not None:
            is_flags = attn_mask.dtype == torch.bool
            bias = torch.where(attn_mask, bias, least) if is_flags else bias + attn_mask
        if self._hidden is not None:
            bias = self._with_hidden(bias)
        if self._fused:
            return attend(query, key, value, bias).to(dtype)

        most = max(_SLAB_ELEMENTS // (math.prod(query.shape[:-2]) * keys), 1)
        parts = []
        for start in range(0, queries, most):
            rows = slice(start, start + most)
            scores = (query[..., rows, :] @ key.mT).to(dtype) * scale
            weights = (scores + bias[..., rows, :]).softmax(-1).to(dtype)
            parts.append((weights.float() @ value).to(dtype))
        return torch.cat(parts, -2)

    def _with_hidden(self, scores: Any) -> Any:
        assert self._hidden is not None
        least = torch.finfo(scores.dtype).min
        return torch.where(self._hidden(*scores.shape[-2:]).to(scores.device), least, scores)


def _expert_counts(model: Any) -> set[int]:
    stated = (vars(module).get("num_experts") for module in model.modules())
    return {count for count in stated if isinstance(count, int) and count > 1}


def _tables(model: Any) -> list[Any]:
    """The layers that turn tokens into vectors and back. Only a language model says which."""
    with contextlib.suppress(AttributeError, NotImplementedError):
        return [model.get_input_embeddings(), model.get_output_embeddings()]
    return [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]


def _unobserved(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():
        return function(*args, **kwargs)


def is_attention(name: str, args: Any) -> bool:
    """Whether this call is fused attention, or the softmax of eager attention."""
    return name in ("scaled_dot_product_attention", "softmax") and bool(args) and args[0].ndim == 4


def quantized(values: Any, how: Quantization) -> Any:
    """In float32, after rounding to a format whose blocks lie along the last axis."""
    width = values.shape[-1]
    block = min(how.block or width, width)
    padded = functional.pad(values, (0, -width % block)) if width % block else values
    blocks = padded.float().unflatten(-1, (-1, block))
    scales = blocks.abs().amax(-1, keepdim=True).clamp_min_(1e-30) / _LARGEST[how.format]
    steps = blocks / scales
    steps = steps.to(torch.float8_e4m3fn).float() if how.format == "e4m3" else steps.round_()
    return steps.mul_(scales).flatten(-2)[..., :width]


def _pieces(matrix: Any, elements: int) -> Iterator[slice]:
    if matrix.is_cuda:
        elements = _SLAB_ELEMENTS * _GPU_SCALE
    most = max(elements // max(matrix.shape[1], 1), 1)
    return (slice(start, start + most) for start in range(0, len(matrix), most))
