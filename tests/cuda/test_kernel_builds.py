"""NVRTC compiles the kernel variants that the planners choose, for every GPU. This needs no GPU.

A sample runs by default. `make check-kernels` runs every case for every GPU, under two NVRTCs.
"""

import multiprocessing
import operator
import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tenspan as ts
from tenspan.cuda import compiler
from tenspan.cuda.devices import Properties
from tenspan.ops.blocks import gpu_plan, layers
from tenspan.ops.gpu import compare, convert, fill, logits, power, reduction
from tenspan.ops.gpu.layout import Operand
from tests.support.common import needs

GPUS = {
    gpu.arch: gpu
    for gpu in [
        Properties("V100", "70", 80, 32 << 30),
        Properties("T4", "75", 40, 16 << 30),
        Properties("A100", "80", 108, 80 << 30),
        Properties("L40S", "89", 142, 48 << 30),
        Properties("H100", "90", 132, 80 << 30),
        Properties("B200", "100", 148, 180 << 30),
        Properties("RTX 5090", "120", 170, 32 << 30),
    ]
}
ROWS, VOCABULARY, HIDDEN = 64, 128_256, 4096

LAYOUTS = {
    "dense": lambda dtype: ts.empty((ROWS, HIDDEN), dtype),
    "offset": lambda dtype: ts.empty(ROWS * HIDDEN + 2, dtype)[2:].reshape(ROWS, HIDDEN),
    "padded": lambda dtype: ts.empty((ROWS, HIDDEN + 64), dtype)[:, :HIDDEN],
    "ragged": lambda dtype: ts.empty((ROWS, HIDDEN + 1), dtype)[:, :HIDDEN],
    "strided": lambda dtype: ts.empty((ROWS, 2 * HIDDEN), dtype)[:, ::2],
    "transposed": lambda dtype: ts.empty((HIDDEN, ROWS), dtype).permute(1, 0),
    "small": lambda dtype: ts.empty((8, 100), dtype),
    "vocabulary": lambda dtype: ts.empty((ROWS, VOCABULARY), dtype),
    "odd vocabulary": lambda dtype: ts.empty((ROWS, 50_257), dtype),
    "experts": lambda dtype: ts.empty((8192, 64), dtype),
    "heads": lambda dtype: ts.empty((4, 128, 8, 128), dtype).permute(0, 2, 1, 3),
    "rank 7": lambda dtype: ts.empty((3,) * 6 + (2100,), dtype)[(np.s_[:2],) * 6],
}


def operand(t):
    position = 2 * t.ptr if t.dtype.bits == 4 else t.ptr
    return Operand(t.dtype.onnx, t.dtype.bits, t.strides, position % 32)


def plan(planner, layout, first, second=None, second_layout=None, variant=0):
    one, other = LAYOUTS[layout](first), LAYOUTS[second_layout or layout](second or first)
    planner._plan(0, one.shape, operand(one), operand(other), variant)


def plan_comparison(planner, layout, actual, expected, expected_layout=None):
    dtypes = (getattr(ts, name) for name in (actual, expected))
    arithmetic = reduction.arithmetic_for(*dtypes, False)
    plan(planner, layout, actual, expected, expected_layout, arithmetic)


def plan_copy(layout, source, target):
    src = LAYOUTS[layout](source)
    convert._plan(0, src.shape, operand(ts.empty(src.shape, target)), operand(src), False)


def plan_blocks(layout, dtype, threads=gpu_plan.THREADS):
    t = LAYOUTS[layout](dtype)
    gpu_plan._kernel.__wrapped__(layers.walk_of(layers.Layer(t, t)), t.ptr % 16, threads, 0)


PLANNERS = {
    "logits": partial(plan_comparison, logits),
    "compare": partial(plan_comparison, compare),
    "copy": plan_copy,
    "fill": partial(plan, fill),
    "power": partial(plan, power),
    "blocks": plan_blocks,
    "uploaded blocks": partial(plan_blocks, threads=gpu_plan.UPLOAD[0]),
    "downloaded blocks": partial(plan_blocks, threads=gpu_plan.DOWNLOAD[0]),
    "finish": lambda: reduction.finisher.__wrapped__(0),
}

# A planner and its arguments, and the architectures for which the sample includes the case.
CASES = {
    ("logits", "vocabulary", "float32", "float32"): ["120"],
    ("logits", "vocabulary", "bfloat16", "bfloat16"): ["120"],
    ("logits", "vocabulary", "bfloat16", "float32"): ["75"],
    ("logits", "vocabulary", "float16", "float16"): [],
    ("logits", "vocabulary", "float16", "float32"): [],
    ("logits", "vocabulary", "float32", "float64"): [],
    ("logits", "odd vocabulary", "float32", "float32"): [],
    ("logits", "odd vocabulary", "bfloat16", "float32"): [],
    ("logits", "transposed", "float16", "float32", "dense"): [],
    ("logits", "experts", "bfloat16", "float32"): [],
    ("logits", "small", "bfloat16", "float32"): [],
    ("compare", "dense", "float32", "float32"): [],
    ("compare", "dense", "bfloat16", "bfloat16"): [],
    ("compare", "dense", "float8_e4m3fn", "float16"): [],
    ("compare", "dense", "int64", "int64"): [],
    ("compare", "dense", "complex64", "complex128"): [],
    ("compare", "ragged", "bfloat16", "float32"): ["120"],
    ("compare", "transposed", "float16", "float32", "dense"): ["100"],
    ("compare", "strided", "float32", "float64"): [],
    ("compare", "heads", "bfloat16", "float32"): [],
    ("compare", "rank 7", "int4", "int8"): [],
    ("compare", "small", "bfloat16", "float32"): ["70"],
    ("compare", "small", "int64", "int64"): ["90"],
    ("compare", "small", "complex64", "complex64"): ["90"],
    ("copy", "dense", "float32", "bfloat16"): [],
    ("copy", "dense", "bfloat16", "float8_e4m3fn"): [],
    ("copy", "dense", "float4_e2m1fn", "float16"): [],
    ("copy", "dense", "int64", "int32"): [],
    ("copy", "offset", "bfloat16", "int4"): ["80"],
    ("copy", "padded", "float16", "float32"): [],
    ("copy", "strided", "float64", "float16"): [],
    ("copy", "heads", "bfloat16", "bfloat16"): [],
    ("copy", "transposed", "float32", "bfloat16"): ["89"],
    ("copy", "transposed", "int8", "int8"): [],
    ("copy", "transposed", "complex128", "complex128"): [],
    ("copy", "small", "float32", "bfloat16"): ["90"],
    ("fill", "dense", "int64"): [],
    ("fill", "padded", "bfloat16"): [],
    ("fill", "rank 7", "uint4"): ["90"],
    ("fill", "small", "float32"): [],
    ("power", "dense", "bfloat16"): ["90"],
    ("power", "dense", "float32"): [],
    ("power", "strided", "float64"): [],
    ("power", "dense", "int32"): [],
    ("power", "dense", "complex64"): [],
    ("power", "small", "float32"): ["90"],
    ("blocks", "heads", "bfloat16"): ["90"],
    ("uploaded blocks", "heads", "bfloat16"): ["75"],
    ("downloaded blocks", "heads", "bfloat16"): ["90"],
    ("blocks", "rank 7", "uint8"): [],
    ("blocks", "strided", "uint8"): [],
    ("finish",): ["90"],
}
IS_FULL = os.environ.get("KERNEL_BUILDS") == "full"
BUILDS = [
    pytest.param(case, arch, id=f"sm_{arch}-{'-'.join(case)}")
    for case, sampled in CASES.items()
    for arch in (GPUS if IS_FULL else sampled)
]


@pytest.fixture
def planned(monkeypatch):
    """Gives the variant that a case's planner asks the compiler for, on a GPU of that kind."""

    def variant_for(case, arch):
        variants = []
        monkeypatch.setattr(compiler, "load", lambda variant, gpu: variants.append(variant) or 0)
        for planner in (compare, logits):
            monkeypatch.setattr(planner, "properties", lambda gpu: GPUS[arch])
        PLANNERS[case[0]](*case[1:])
        (variant,) = variants
        return variant

    return variant_for


@pytest.fixture(scope="module")
def nvrtc_version():
    _, *version = needs("cuda.bindings.nvrtc").nvrtcVersion()
    if wanted := os.environ.get("NVRTC_VERSION"):
        assert ".".join(map(str, version)) == wanted, "the bindings found another NVRTC"
    return version


@pytest.mark.parametrize(("case", "arch"), BUILDS)
def test_a_planned_kernel_compiles(planned, nvrtc_version, case, arch):
    """The compiler may crash or hang, so it gets a process of its own. No cache is read."""
    if arch == "70" and nvrtc_version[0] > 12:
        pytest.skip("NVRTC 13 has dropped the V100")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tenspan.ops.gpu.logits", "cuda.bindings.nvrtc", "pytest"])
    entry = compiler._Entry(planned(case, arch), arch)
    child = context.Process(target=operator.methodcaller("compile"), args=(entry,))
    child.start()
    child.join(300)
    status = child.exitcode
    child.kill()
    assert status == 0


def test_each_case_gets_its_own_variant_and_the_sample_has_every_kernel(planned):
    assert len({planned(case, "90") for case in CASES}) == len(CASES)
    sampled = {planned(case, arch).name for case, archs in CASES.items() for arch in archs}
    assert sampled == {path.stem for path in Path(logits.__file__).parent.glob("*.cu")}
