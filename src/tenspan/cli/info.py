"""`tenspan info`."""

import importlib.metadata

import tenspan
from tenspan._core.driver import driver_version, require_gpu
from tenspan.cuda import compiler, extra
from tenspan.cuda.devices import properties
from tenspan.ops.cpu.kernels import simd_target, simd_targets

# For each extra, the distributions that it needs; any one name in a tuple will do.
_EXTRAS: dict[str, tuple[list[tuple[str, ...]], str]] = {
    "CUDA extra": (
        [("cuda-bindings",), ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")],
        extra.REMEDY,
    ),
    "hf extra": ([("torch",), ("transformers",)], "install tenspan[hf]"),
}


def info() -> None:
    """Show what this installation can use, and how to add what is missing."""
    facts = [
        ("tenspan", tenspan.__version__),
        ("SIMD target", f"{simd_target()} (this CPU runs {', '.join(simd_targets())})"),
        ("threads", f"{tenspan.get_num_threads()} (TENSPAN_NUM_THREADS limits them)"),
        ("driver", _driver()),
        *_gpus(),
        *[(name, _extra(*needs)) for name, needs in _EXTRAS.items()],
    ]
    for name, value in facts:
        print(f"{name:<12} {value}")


def _driver() -> str:
    version = driver_version()
    if version is None:
        return "missing: GPU, pinned and managed memory need an NVIDIA driver for CUDA 12 or later"
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def _gpus() -> list[tuple[str, str]]:
    try:
        require_gpu(0)
    except tenspan.DeviceError:
        return [("GPUs", "none: check nvidia-smi and CUDA_VISIBLE_DEVICES")]
    return [(f"cuda:{index}", _gpu(index)) for index in range(tenspan.device_count())]


def _gpu(index: int) -> str:
    try:
        gpu = properties(index)
    except tenspan.DeviceError:
        return "present; the CUDA extra is needed to describe it and to compute on it"
    description = f"{gpu.name}, sm_{gpu.arch}, {gpu.memory / 2**30:.0f} GiB"
    reason = compiler.why_unsupported(gpu.arch)
    return f"{description}; no kernel can run on it: {reason}" if reason else description


def _extra(needs: list[tuple[str, ...]], remedy: str) -> str:
    found = [next(filter(None, map(_installed, names)), None) for names in needs]
    missing = [names[0] for names, version in zip(needs, found, strict=True) if version is None]
    return f"missing {', '.join(missing)}: {remedy}" if missing else ", ".join(map(str, found))


def _installed(name: str) -> str | None:
    try:
        return f"{name} {importlib.metadata.version(name)}"
    except importlib.metadata.PackageNotFoundError:
        return None
