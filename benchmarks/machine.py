"""The hardware and the versions that a run of the benchmarks used."""

import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import tenspan as ts


def describe() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    hardware = f"{ts.get_num_threads()} cores of {model[1] if model else platform.machine()}"
    versions = {
        "Python": platform.python_version(),
        "NumPy": np.__version__,
        "torch": torch.__version__,
    }
    if shutil.which("nvidia-smi"):  # Asking torch would start CUDA before the CPU's rows end.
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"]
        hardware += f" and one {subprocess.check_output(query, text=True).strip()}"
        versions["CUDA"] = torch.version.cuda
    if cupy := sys.modules.get("cupy"):
        versions["CuPy"] = cupy.__version__
    return f"{hardware}; {', '.join(f'{name} {number}' for name, number in versions.items())}"
