"""The hardware's limits"""

import tenspan as ts
from benchmarks import limits
from benchmarks.harness import Metric, featured


def rows():
    measured = {"reading host memory": limits.HOST_READ, "copying host memory": limits.HOST_COPY}
    if ts.device_count():
        measured |= {
            "GPU memory": limits.GPU_MEMORY,
            "PCIe, to the GPU": limits.UPLOAD,
            "PCIe, from the GPU": limits.DOWNLOAD,
        }
    for job, limit in measured.items():
        yield featured(Metric(job, lambda limit=limit: limit() / 1e9, "GB/s"))
