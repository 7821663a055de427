"""Translates the Cython modules whose sources have changed into C. CMakeLists.txt runs it.

Cython takes four times longer to start than to translate a module, so it starts once for each CPU.
"""

import os
import re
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

# Cython up to 3.3.0 drops a field's old value before it stores the new one. A deleter that this
# runs, or a thread that it lets in, would find the field dangling.
EARLY_DROP = re.compile(
    r"__Pyx_DECREF\((?:\(PyObject \*\))?(.+->\w+)\);\n *\1 = (.+);$", re.MULTILINE
)
LATE_DROP = r"{ PyObject *old_value = (PyObject *)\1;\n  \1 = \2; __Pyx_DECREF(old_value); }"


def store_before_dropping(generated: Path) -> None:
    code, changes = EARLY_DROP.subn(LATE_DROP, generated.read_text("utf-8"))
    if changes:
        generated.write_text(code, "utf-8")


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
    for generated in output_root.rglob("*.c"):
        store_before_dropping(generated)
    stamp.touch()


if __name__ == "__main__":
    translate(sys.argv[1], Path(sys.argv[2]))
