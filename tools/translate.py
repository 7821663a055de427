"""Translates the Cython modules whose sources have changed into C. CMakeLists.txt runs it.

Cython takes four times longer to start than to translate a module, so it starts once for each CPU.
"""

import os
import sys
from pathlib import Path

from Cython.Build import cythonize

DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "auto_pickle": False,
    "unraisable_tracebacks": False,
    "autotestdict": False,
}


def translate(source_root: str, output_root: Path) -> None:
    """Each C file lands at its source's absolute path, under `output_root`."""
    stamp = output_root / "stamp"
    directives_changed = not stamp.exists() or stamp.stat().st_mtime < os.path.getmtime(__file__)
    cythonize(
        [str(module) for module in Path(source_root).rglob("*.pyx")],
        build_dir=str(output_root),
        include_path=[source_root],
        compiler_directives=DIRECTIVES,
        force=directives_changed,
        nthreads=len(os.sched_getaffinity(0)),
        quiet=True,
    )
    stamp.touch()


if __name__ == "__main__":
    translate(sys.argv[1], Path(sys.argv[2]))
