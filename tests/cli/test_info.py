import subprocess
import sys

import tenspan as ts


def test_info_names_what_is_there_and_the_remedy_for_what_is_not():
    report = subprocess.check_output([sys.executable, "-m", "tenspan", "info"], text=True)
    facts = {line[:12].strip(): line[13:] for line in report.splitlines()}
    assert facts["tenspan"] == ts.__version__
    assert facts["threads"].startswith(f"{ts.get_num_threads()} ")
    assert facts["SIMD target"].split()[0] in ("baseline", "avx2", "avx512")
    if ts.device_count():
        assert "sm_" in facts["cuda:0"]
        assert facts["driver"].startswith("CUDA 1")
    else:
        assert "nvidia-smi" in facts["GPUs"]
    for extra in ("CUDA extra", "hf extra"):
        assert ("missing" in facts[extra]) == ("install tenspan[" in facts[extra])
