"""Physical limits"""

import tenspan as ts
from benchmarks import limits
from benchmarks.harness import Figure


def rows():
    measured = {"reading host memory": limits.HOST_READ, "copying host memory": limits.HOST_COPY}
    if ts.device_count():
        measured |= {
            "GPU memory": limits.GPU_MEMORY,
            "the link, to the GPU": limits.UPLOAD,
            "the link, from the GPU": limits.DOWNLOAD,
        }
    for job, limit in measured.items():
        yield Figure(job, lambda limit=limit: limit() / 1e9, "GB/s")
