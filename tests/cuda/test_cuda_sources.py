"""The compiler names what it lacks, and its cache only ever saves time. Few of these need a GPU."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tenspan as ts
from tenspan.cli import info
from tenspan.cuda import compiler
from tenspan.cuda.devices import Properties
from tenspan.ops.gpu.layout import Access
from tests.support.common import run_python, smallest_stack

nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="compiling needs the extra cu12 or cu13")

ELF = b"\x7fELF"


def fill_variant(dtype, **extra):
    types = {"DST_TYPE": dtype.onnx, "SRC_TYPE": dtype.onnx, "SRC_ACCESS": Access.STRIDED}
    macros = types | {"GROUP": 1, "UNROLL": 1, "OUTER_AXES": 4, "THREADS": 128} | extra
    return compiler.Variant("tenspan.ops.gpu", "fill", tuple(macros.items()))


SMALL = fill_variant(ts.float32)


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


def test_a_failed_compilation_names_the_kernel_and_the_gpu_and_shows_the_log():
    with pytest.raises(ts.DeviceError, match=r'(?s)fill kernel for sm_90.*"DST_TYPE" is undefined'):
        compiler.cubin(SMALL._replace(macros=()), "90")


KNOWN_ARCHS = {(12, 1): [50, 70, 75, 90], (12, 8): [50, 70, 75, 90, 120], (13, 0): [75, 90, 120]}


@pytest.mark.parametrize(
    ("version", "driver", "arch", "remedy"),
    [
        ((13, 0), 13000, "70", r"uninstall nvidia-cuda-nvrtc, and install tenspan\[cu12\]"),
        ((13, 0), 12080, "90", r"uninstall nvidia-cuda-nvrtc, and install tenspan\[cu12\]"),
        ((13, 0), 13050, "130", "upgrade nvidia-cuda-nvrtc$"),
        ((12, 1), 12080, "120", "upgrade nvidia-cuda-nvrtc-cu12$"),
        ((12, 8), 13000, "110", r"install tenspan\[cu13\]$"),
        ((12, 8), 12080, "61", r"only on GPUs from sm_70"),
    ],
)
def test_an_nvrtc_that_cannot_serve_a_gpu_names_one_that_can(
    monkeypatch, version, driver, arch, remedy
):
    monkeypatch.setattr(nvrtc, "nvrtcVersion", lambda: (0, *version))
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, KNOWN_ARCHS[version]))
    monkeypatch.setattr(compiler, "driver_version", lambda: driver)
    with pytest.raises(ts.DeviceError, match=f"fill kernel for sm_{arch}: .*{remedy}"):
        compiler.cubin(SMALL, arch)


def test_info_says_when_the_installed_nvrtc_cannot_serve_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [75, 90]))
    monkeypatch.setattr(info, "require_gpu", lambda index: None)
    monkeypatch.setattr(ts, "device_count", lambda: 2)
    gpus = [Properties("V100", "70", 80, 32 << 30), Properties("H100", "90", 132, 80 << 30)]
    monkeypatch.setattr(info, "properties", gpus.__getitem__)
    info.info()
    facts = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert "install tenspan[cu12]" in facts["cuda:0"]
    assert facts["cuda:1"] == "H100, sm_90, 80 GiB"


def test_a_warm_cache_spares_the_compiler(monkeypatch):
    cold = compiler.cubin(SMALL, "90")
    monkeypatch.setattr(nvrtc, "nvrtcCreateProgram", None)
    assert compiler.cubin(SMALL, "90") == cold


def test_other_macros_or_gpus_get_their_own_code():
    other = fill_variant(ts.bfloat16)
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
    unused = fill_variant(ts.float32, UNUSED=1)
    monkeypatch.setattr(compiler, "_run_nvrtc", lambda code, options: bytes(4096))
    with pytest.raises(ts.DeviceError, match="cannot load the fill kernel"):
        compiler.load(unused, 0)
    assert entries(cache) == []


def test_a_thread_with_a_small_stack_can_compile():
    variant = SMALL._replace(macros=tuple((name, int(value)) for name, value in SMALL.macros))
    code = f"""
        import threading
        from tenspan.cuda.compiler import Variant, cubin
        threading.stack_size({smallest_stack()})
        thread = threading.Thread(target=lambda: print(cubin({variant}, "90")[:4]))
        thread.start()
        thread.join()
        print(threading.stack_size())
    """
    assert run_python(code).split() == [str(ELF), str(smallest_stack())]
