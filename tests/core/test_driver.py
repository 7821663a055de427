"""The driver's calls, against its header and where its manual leaves the answer open."""

import re
import subprocess
import threading
from pathlib import Path

import pytest

import tenspan as ts
from tenspan._core.driver import check
from tests.support.common import ROOT, needs, needs_program, run_python

DRIVER = ROOT / "src/tenspan/_core/driver"


def parameter_types(parameters):
    without_callback = re.sub(r"void \(\*(\w+)\)\(.*?\) noexcept nogil", r"void* \1", parameters)
    return [re.sub(r"\w+$", "", text.strip()) for text in without_callback.split(",")]


@pytest.mark.gpu  # for the toolkit's headers
def test_the_table_has_the_signatures_of_the_version_that_it_asks_for(tmp_path):
    source = tmp_path / "signatures.c"
    source.write_text("#include <stdint.h>\n#include <cudaTypedefs.h>\n")
    nvcc = needs_program("nvcc")
    header = subprocess.check_output([nvcc, "-E", source], text=True)
    version = int(re.search(r"SIGNATURE_VERSION = (\d+)", Path(f"{DRIVER}.pyx").read_text())[1])
    declarations = Path(f"{DRIVER}.pxd").read_text()
    calls = re.findall(r"int \(\*(\w+)\)\((.*?)\) noexcept nogil\n", declarations, re.DOTALL)
    assert len(calls) == Path(f"{DRIVER}.pyx").read_text().count('bind(b"')
    claims = []
    for name, ours in calls:
        known = re.findall(rf"\*PFN_cu{name}_v(\d+)\)\((.*?)\);", header)
        theirs = max((int(since), text) for since, text in known if int(since) <= version)[1]
        for our, their in zip(parameter_types(ours), parameter_types(theirs), strict=True):
            claims.append(f"sizeof({our}) == sizeof({their})")
            if "*" in our and our.strip() != "void*":
                claims.append(f"sizeof(*({our})0) == sizeof(*({their})0)")
    with source.open("a") as file:
        file.writelines(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    subprocess.run([nvcc, "-c", source, "-o", tmp_path / "signatures.o"], check=True)


def test_a_status_is_reported_with_or_without_a_driver():
    with pytest.raises(ts.DeviceError, match=r"refused cuMemFree: .* \(1\)"):
        check(1, "cuMemFree")


@pytest.mark.gpu
def test_a_fork_after_another_library_started_cuda_is_explained():
    program = """
        import os, tenspan as ts
        from cuda.bindings import driver

        driver.cuInit(0)
        if os.fork():
            os.wait()
        else:
            try:
                ts.empty(1, device="cuda")
            except ts.DeviceError as error:
                print(error, flush=True)
            os._exit(0)
    """
    assert "'spawn'" in run_python(program)


@pytest.mark.gpu
def test_events_destroyed_by_a_thread_without_a_context_void_no_capture():
    torch, stream = needs("torch"), ts.Stream()
    with ts.Timer(stream) as timer:
        held = [timer, *(stream.record() for _ in range(1000))]  # more than are kept for reuse
    del timer
    x = torch.zeros(1, device="cuda").add_(0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        thread = threading.Thread(target=held.clear)
        thread.start()
        thread.join()
        x.add_(1)
    graph.replay()
    assert x.item() == 1
