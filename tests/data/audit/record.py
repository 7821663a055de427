"""Writes the report that `make demo` shows. Run it as a module, from the repository's root."""

import tempfile
from pathlib import Path

from benchmarks.verdicts.serving.models import REAL, model
from examples.support.llama_cpp_engine import write_gguf
from tenspan import testing as tt
from tests.support.real_servers import llama_server

FAULTS = "--rope-freq-base", 10_000, "--no-jinja", "--chat-template", "zephyr"

served = model(REAL)
with tempfile.TemporaryDirectory() as folder:
    gguf = write_gguf(served.reference, Path(folder, "q.gguf"), "q8_0", None, served.tokenizer)
    with llama_server(gguf, "--alias", "smollm2", *FAULTS) as url:
        report = tt.audit(url, REAL, precision="w8a8", quick=True, max_context=128)
Path(__file__).with_name("report.txt").write_text(f"{report}\n", encoding="utf-8")
