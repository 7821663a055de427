"""`audit` of llama-server with SmolLM2-135M in 8 bits"""

import functools
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Ceiling, featured
from tenspan.testing.auditing.transcript import Transcript


def over_server(gguf, model, *options):
    """The whole command's time, with loading the model, over that of the server's replies."""
    from tests.support.real_servers import llama_server

    with tempfile.TemporaryDirectory() as saved, llama_server(gguf, threads=-1) as url:
        command = [sys.executable, "-m", "tenspan", "audit", url, "--model", model]
        start = time.perf_counter()
        subprocess.run([*command, "--precision", "w8a8", "--save", saved, *options], check=True)
        seconds = time.perf_counter() - start
        exchanges = Transcript.load(Path(saved)).exchanges.values()
    together = [each.reply.seconds for each in exchanges if each.role == "together"]
    own = sum(each.reply.seconds for each in exchanges) - sum(together) + max(together)
    print(f"  the audit took {seconds:.0f} s, and the server {own:.0f} s")
    return seconds / own


def rows():
    if not shutil.which("llama-server"):
        return
    from benchmarks.verdicts.serving.models import REAL, model
    from examples.support.llama_cpp_engine import write_gguf

    with tempfile.TemporaryDirectory() as folder:
        served = model(REAL)
        gguf = write_gguf(served.reference, Path(folder, "q.gguf"), "q8_0", None, served.tokenizer)
        for options in (["--quick"], []):
            measure = functools.partial(over_server, gguf, REAL, *options)
            job = " ".join(["audit", *options])
            yield featured(Ceiling(job, measure, 5, "× the server's own time"))
