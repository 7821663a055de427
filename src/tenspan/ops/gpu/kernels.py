"""Getting this folder's kernels from the compiler."""

from tenspan.cuda import compiler

PLANS_KEPT = 1024  # by each launcher: planning costs more than launching
MAX_BLOCKS = 2**31 - 1


def load(name: str, gpu: int, **macros: int) -> int:
    """The address of the kernel in `<name>.cu`, built with these macros."""
    return compiler.load(compiler.Variant(__package__, name, tuple(macros.items())), gpu)
