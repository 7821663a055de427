"""The CUDA kernels compile, and their cache only ever saves time. Few of these need a GPU."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tenspan as ts
from tenspan.cuda import compiler
from tenspan.ops.gpu.layout import ANY_TYPE, Access
from tenspan.ops.gpu.reduction import Arithmetic, Reading, general_reading

nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="compiling needs the extra cu12 or cu13")

ELF = b"\x7fELF"


def variant(name, **macros):
    return compiler.Variant("tenspan.ops.gpu", name, tuple({"THREADS": 128, **macros}.items()))


def elementwise(name, dst=ANY_TYPE, src=ANY_TYPE, access=Access.STRIDED, group=1, axes=4, **own):
    types = {"DST_TYPE": dst, "SRC_TYPE": src, "SRC_ACCESS": access}
    return variant(name, **types, GROUP=group, UNROLL=1, OUTER_AXES=axes, **own)


def comparison(name, reading, axes=4):
    tuning = {"RESIDENT_BLOCKS": 2, "PREFETCH_STEPS": 1, "TILE_SPANS": 0}
    return variant(name, **reading._asdict(), **tuning, OUTER_AXES=axes, LISTED=10)


BF16, F32, INT4 = ts.bfloat16.onnx, ts.float32.onnx, ts.int4.onnx
MIXED = Reading(BF16, F32, Access.SHIFTED, Access.ALIGNED, Arithmetic.FLOAT, 4, 1)
TILES = {"DST_GROUP": 8, "SRC_GROUP": 1, "TILE_WIDTH": 64, "TILE_HEIGHT": 64, "OUTER_AXES": 4}
SMALL = elementwise("fill", F32, F32)
SAMPLES = {
    "general convert": elementwise("convert"),
    "packed convert": elementwise("convert", INT4, BF16, Access.SHIFTED, group=8, axes=0),
    "transpose": variant("transpose", DST_TYPE=BF16, SRC_TYPE=F32, **TILES),
    "fill of rank 64": elementwise("fill", axes=64),
    "general power": elementwise("power", SHORT_CUT=0),
    "quick power": elementwise("power", BF16, BF16, Access.ALIGNED, group=2, SHORT_CUT=0),
    "mixed compare": comparison("compare", MIXED, axes=0),
    "integer compare of rank 64": comparison("compare", general_reading(Arithmetic.INTEGER), 64),
    "complex compare": comparison("compare", general_reading(Arithmetic.COMPLEX)),
    "mixed logits": comparison("logits", MIXED),
    "blocks": variant("blocks", UNROLL=8, OUTER_AXES=4, UNIT_BYTES=16),
    "byte blocks of rank 64": variant("blocks", UNROLL=8, OUTER_AXES=64, UNIT_BYTES=1),
    "finish": variant("finish", LISTED=10),
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "not" / "made" / "yet"
    monkeypatch.setenv("TENSPAN_CACHE_DIR", str(folder))
    return folder


def entries(cache):
    return [path for path in cache.rglob("*") if path.is_file()]


def run_twice_at_once(code):
    command = [sys.executable, "-c", code]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    outputs = [process.communicate(timeout=120)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    return outputs


@pytest.mark.parametrize("sample", SAMPLES)
def test_kernels_compile(sample):
    assert compiler.cubin(SAMPLES[sample], "90").startswith(ELF)


def test_kernels_need_nothing_from_recent_gpus():
    assert compiler.cubin(SAMPLES["mixed logits"], "75").startswith(ELF)  # NVRTC 13's oldest


def test_a_failed_compilation_names_the_kernel_and_the_gpu():
    with pytest.raises(ts.DeviceError, match="fill kernel for sm_10"):
        compiler.cubin(SMALL, "10")


def test_a_warm_cache_spares_the_compiler(monkeypatch):
    cold = compiler.cubin(SMALL, "90")
    monkeypatch.setattr(nvrtc, "nvrtcCreateProgram", None)
    assert compiler.cubin(SMALL, "90") == cold


def test_other_macros_or_gpus_get_their_own_code():
    other = elementwise("fill", BF16, BF16)
    builds = [compiler.cubin(*build) for build in [(SMALL, "90"), (SMALL, "80"), (other, "90")]]
    assert len(set(builds)) == 3


def test_a_damaged_entry_is_replaced(cache):
    sound = compiler.cubin(SMALL, "90")
    (entry,) = entries(cache)
    size = entry.stat().st_size
    os.truncate(entry, size // 2)
    assert compiler.cubin(SMALL, "90") == sound
    assert entry.stat().st_size == size


def test_a_folder_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # unlike a mode, this also stops root
    monkeypatch.setenv("TENSPAN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert compiler.cubin(SMALL, "90").startswith(ELF)


def test_a_folder_that_can_only_be_read_still_saves_time(cache, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    kept = compiler.cubin(SMALL, "90")
    for change in ("mkdir", "write_bytes", "replace", "unlink"):
        monkeypatch.setattr(Path, change, refuse)
    assert compiler.cubin(SMALL, "80").startswith(ELF)
    monkeypatch.setattr(nvrtc, "nvrtcCreateProgram", None)
    assert compiler.cubin(SMALL, "90") == kept
    assert len(entries(cache)) == 1


def test_an_entry_that_cannot_be_replaced_leaves_no_litter(cache):
    sound = compiler.cubin(SMALL, "90")
    (entry,) = entries(cache)
    entry.unlink()
    entry.mkdir()
    assert compiler.cubin(SMALL, "90") == sound
    assert entries(cache) == []


def test_a_folder_that_is_deleted_meanwhile_is_made_again(cache):
    sound = compiler.cubin(SMALL, "90")
    shutil.rmtree(cache)
    assert compiler.cubin(SMALL, "90") == sound
    assert len(entries(cache)) == 1


def test_the_default_folder_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("TENSPAN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiler.cubin(SMALL, "90")
    assert len(entries(tmp_path / "tenspan")) == 1


def test_two_processes_can_fill_the_cache_at_once(cache):
    macros = tuple((name, int(value)) for name, value in SMALL.macros)
    outputs = run_twice_at_once(
        "from tenspan.cuda.compiler import Variant, cubin\n"
        f"print(cubin({SMALL._replace(macros=macros)!r}, '90').hex())"
    )
    assert outputs == [compiler.cubin(SMALL, "90").hex() + "\n"] * 2
    assert len(entries(cache)) == 1


@pytest.mark.gpu
def test_kernels_run_from_a_cold_and_then_a_warm_cache():
    fill = "import tenspan as ts; print(ts.full(2, 7, 'int32', device='cuda').tolist())"
    without_compiler = "import sys; sys.modules['cuda.bindings.nvrtc'] = None; "
    assert run_twice_at_once(fill) == ["[7, 7]\n"] * 2
    assert run_twice_at_once(without_compiler + fill) == ["[7, 7]\n"] * 2


@pytest.mark.gpu
def test_code_that_the_driver_refuses_is_not_kept(cache, monkeypatch):
    unused = elementwise("fill", F32, F32, UNUSED=1)
    monkeypatch.setattr(compiler, "_run_nvrtc", lambda code, options: bytes(4096))
    with pytest.raises(ts.DeviceError, match="cannot load the fill kernel"):
        compiler.load(unused, 0)
    assert entries(cache) == []
