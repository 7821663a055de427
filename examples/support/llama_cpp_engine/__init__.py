"""llama.cpp as a second engine for GPT-2, GPT-NeoX and Llama models.

It needs cffi, setuptools, gguf, a C compiler, and llama.cpp's `bin` folder on PATH:

    micromamba create -p ./llama -c conda-forge 'llama.cpp=*=cpu*'
"""

from .convert import write_gguf
from .engine import Engine

__all__ = ["Engine", "write_gguf"]
