"""Runs each target in a process of its own, as libFuzzer ends the one that it runs in."""

import argparse
import importlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from fuzz import TARGETS

MAX_MEGABYTES = 1024
MAX_SECONDS_AN_INPUT = 5
MAX_INPUT_BYTES = 4096

IN_MEMORY = "/dev/shm"  # each input is written as files, and a disk would set the pace
ROOT = Path(__file__).parent.parent


def fuzz(target: str, seconds: int, out: Path) -> bool:
    corpus = out / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(importlib.import_module(f"fuzz.{target}").seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    options = [
        f"-max_total_time={seconds}",
        f"-rss_limit_mb={MAX_MEGABYTES}",
        f"-timeout={MAX_SECONDS_AN_INPUT}",
        f"-max_len={MAX_INPUT_BYTES}",
        "-len_control=0",
        f"-artifact_prefix={out}/",
    ]
    with tempfile.TemporaryDirectory(dir=IN_MEMORY) as folder, (out / "log").open("wb") as log:
        command = [sys.executable, "-m", "fuzz.engine", target, folder, *options, corpus]
        done = subprocess.run(command, cwd=ROOT, stdout=log, stderr=log)
    lines = (out / "log").read_text(errors="replace").splitlines()
    if done.returncode:
        print(f"{target}: FAILED; the log and the input are in {out}")
        print(*[line[:300] for line in lines if not line.startswith(("#", "INFO"))][-30:], sep="\n")
        return False
    inputs, edges = re.findall(r"#(\d+)\s+DONE\s+cov: (\d+)", "\n".join(lines))[-1]
    print(f"{target}: {int(inputs):,} inputs reached {edges} edges", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser("python -m fuzz", description="Fuzz tenspan's parsers.")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=60, help="for each target (default: 60)")
    parser.add_argument(
        "--out", type=Path, default=ROOT / "build/fuzz", help="for corpora, logs and findings"
    )
    given = parser.parse_args()
    if unknown := set(given.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)!r}; choose from {', '.join(TARGETS)}")
    if given.seconds < 1:
        parser.error("--seconds must be 1 or more")
    out = given.out.resolve()
    passed = [fuzz(target, given.seconds, out / target) for target in given.targets or TARGETS]
    return 0 if all(passed) else 1


sys.exit(main())
