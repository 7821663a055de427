"""Starting ranks on the loopback address."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.common import needs, needs_program

LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HYDRA_IFACE": "lo",
    # Open MPI otherwise refuses root, and more ranks than cores.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def torchrun(ranks):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address]


def mpiexec(ranks):
    needs("mpi4py")
    beside_python = shutil.which("mpiexec", path=Path(sys.executable).parent)
    return [beside_python or needs_program("mpiexec"), "-n", str(ranks), sys.executable]


def launch(launcher, *arguments, timeout=150):
    """What the ranks print. They must all exit cleanly, and in time."""
    with subprocess.Popen(
        [*launcher, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | LOOPBACK,
    ) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        finally:
            process.terminate()  # unlike a kill, this lets a launcher end its ranks
    assert process.returncode == 0, errors
    return output
