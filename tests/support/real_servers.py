"""Starting llama-server and Ollama on the loopback address."""

import contextlib
import os
import signal
import socket
import subprocess
import time

import httpx

from tests.support.common import needs_program

THREADS = 1  # Their threads spin while they wait, which is very slow beside other tests.


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def _serving(command, port, ready_path, log, environment=None):
    url = f"http://127.0.0.1:{port}"
    with log.open("w") as out:
        process = subprocess.Popen(
            command, stdout=out, stderr=out, env=environment, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 120
        while not _answers(url + ready_path):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _answers(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False


def llama_server(gguf, *options, threads=THREADS):
    port = free_port()
    command = [needs_program("llama-server"), "-m", gguf, "--host", "127.0.0.1", "--port", port]
    command += ["--threads", threads, "--no-warmup", *options]
    return _serving(list(map(str, command)), port, "/health", gguf.with_suffix(".log"))


@contextlib.contextmanager
def ollama(gguf, home):
    port, program = free_port(), needs_program("ollama")
    own = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    (home / "Modelfile").write_text(f"FROM {gguf}\nPARAMETER num_thread {THREADS}\n")
    with _serving([program, "serve"], port, "/api/version", home / "log", os.environ | own) as url:
        create = [program, "create", "served", "--file", home / "Modelfile"]
        subprocess.run(create, env=os.environ | own, check=True, capture_output=True)
        yield url
