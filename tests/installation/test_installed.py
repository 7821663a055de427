"""What a user does first works, in an environment that has nothing of the checkout."""

import platform
import re
import sys

import pytest

from tests.support.common import ROOT, needs_program

HERE = ROOT / "tests/installation"
DUMPS = ROOT / "tests/data/dumps"
GOLDENS = ROOT / "tests/data/goldens"


def test_the_readme_example(installed):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    printed = installed.run("python", "-c", example[1] + "print(ts.__file__)")
    assert "1,024 of 2,048" in printed
    assert str(installed.folder) in printed


def test_the_kernels(installed):
    assert "agree with NumPy" in installed.run("python", HERE / "kernels_program.py")


@pytest.mark.parametrize("command", ["info", "show", "diff", "verify", "record"])
def test_help(installed, command):
    assert f"tenspan {command}" in installed.run("tenspan", command, "--help")


def test_info(installed):
    assert "install tenspan[hf]" in installed.run("tenspan", "info")


def test_show(installed):
    assert "bfloat16" in installed.run("tenspan", "show", DUMPS / "bfloat16.safetensors")


@pytest.mark.parametrize(("port", "code"), [("bfloat16", 0), ("bfloat16_missing_bias", 1)])
def test_diff(installed, port, code, tmp_path):
    dumps = DUMPS / "float32.safetensors", DUMPS / f"{port}.safetensors"
    installed.run("tenspan", "diff", *dumps, "--html", tmp_path / "page.html", code=code)
    assert "</html>" in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.parametrize(("run", "code"), [("bf16", 0), ("bug_position_decode", 1)])
def test_verify(installed, run, code, tmp_path):
    options = "--policy", "bf16", "--html", tmp_path / "page.html"
    installed.run("tenspan", "verify", GOLDENS / "fp32", GOLDENS / run, *options, code=code)
    assert "</html>" in (tmp_path / "page.html").read_text("utf-8")


def test_record_names_the_extra_that_it_needs(installed):
    prompts = "--prompts", ROOT / "examples/support/prompts.txt"
    (line,) = installed.run("tenspan", "record", "gpt2", "out", *prompts, code=2).splitlines()
    assert "tenspan[hf]" in line


def test_replay_names_the_extra_that_it_needs(installed):
    dump = ROOT / "tests/data/dumps/bfloat16.safetensors"
    assert "tenspan[hf]" in installed.run(
        "tenspan", "replay", "gpt2", dump, "--tokens", "1", code=2
    )


def test_weights_sleep_and_slices_need_no_extra(installed):
    dump = ROOT / "tests/data/dumps/float32.safetensors"
    assert installed.run("tenspan", "weights", dump, dump).startswith("PASS")
    program = f"""if True:
        import tenspan as ts
        pool = ts.Pool("cpu", sleepable=True)
        t = ts.load({str(dump)!r}).read("h.0", (0, 0), out=ts.empty(768, pool=pool))
        print(any(t.tolist())), pool.sleep(keep=False), pool.wake(), print(any(t.tolist()))
    """
    assert installed.run("python", "-c", program).split() == ["True", "False"]


@pytest.mark.heavy
def test_the_gguf_extra_reads_a_file(wheel, empty_environment, tmp_path):
    program = f"""if True:
        import gguf, numpy, tenspan
        writer = gguf.GGUFWriter(path := {str(tmp_path / "a.gguf")!r}, "llama")
        writer.add_tensor("w", numpy.arange(3, dtype="f4"))
        writer.write_header_to_file(), writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        print(tenspan.load(path)["w"].tolist())
    """
    printed = empty_environment.install(f"{wheel}[gguf]").run("python", "-c", program)
    assert printed.strip() == "[0.0, 1.0, 2.0]"


def test_a_type_checker_sees_the_types(from_wheel):
    mypy = sys.executable, "-m", "mypy", "--strict", "--python-executable", from_wheel.python
    assert "Success" in from_wheel.run(*mypy, HERE / "typed_program.py")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has several SIMD targets")
@pytest.mark.parametrize(
    ("cpu", "target"),
    [
        ("Nehalem", "baseline"),
        pytest.param("IvyBridge", "baseline", marks=pytest.mark.heavy),  # AVX, but not AVX2
        pytest.param("Haswell", "avx2", marks=pytest.mark.heavy),
    ],
)
def test_an_older_cpu(from_wheel, cpu, target, monkeypatch):
    # It would make NumPy use instructions that the emulated CPU lacks.
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)
    emulator = needs_program("qemu-x86_64"), "-cpu", cpu
    printed = from_wheel.run(*emulator, from_wheel.python, HERE / "kernels_program.py")
    assert f"the {target} kernels agree with NumPy" in printed


@pytest.mark.heavy
@pytest.mark.parametrize("extra", ["cu12", "cu13"])
def test_a_cuda_extra_compiles_a_kernel(wheel, empty_environment, extra):
    program = """if True:
        from tenspan.cuda.compiler import Variant, cubin
        variant = Variant("tenspan.ops.gpu", "finish", (("THREADS", 128), ("LISTED", 10)))
        print(cubin(variant, "90")[1:4].decode())
    """
    assert "ELF" in empty_environment.install(f"{wheel}[{extra}]").run("python", "-c", program)
