"""llama.cpp's C interface, through cffi in API mode.

The compiler reads the installed headers, so only the fields in use are declared here.
"""

import functools
import hashlib
import importlib.util
import os
import shutil
import sysconfig
import tempfile
from pathlib import Path

import cffi

DECLARATIONS = """
enum ggml_type { GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_I32, ... };
enum ggml_log_level { GGML_LOG_LEVEL_ERROR, ... };
struct ggml_tensor {
    enum ggml_type type;
    int64_t ne[...];
    size_t nb[...];
    void *data;
    char name[...];
    ...;
};
struct llama_model_params { int32_t n_gpu_layers; ...; };
struct llama_context_params {
    uint32_t n_ctx, n_batch, n_ubatch;
    int32_t n_threads, n_threads_batch;
    bool (*cb_eval)(struct ggml_tensor *, bool, void *);
    void *cb_eval_user_data;
    ...;
};
struct llama_batch { int8_t *logits; ...; };

void llama_backend_init(void);
void llama_log_set(void (*)(enum ggml_log_level, const char *, void *), void *);
struct llama_model_params llama_model_default_params(void);
struct llama_model *llama_model_load_from_file(const char *, struct llama_model_params);
void llama_model_free(struct llama_model *);
const struct llama_vocab *llama_model_get_vocab(const struct llama_model *);
int32_t llama_vocab_n_tokens(const struct llama_vocab *);
struct llama_context_params llama_context_default_params(void);
struct llama_context *llama_init_from_model(struct llama_model *, struct llama_context_params);
void llama_free(struct llama_context *);
struct llama_memory_i *llama_get_memory(const struct llama_context *);
void llama_memory_clear(struct llama_memory_i *, bool);
struct llama_batch llama_batch_get_one(int32_t *, int32_t);
int32_t llama_decode(struct llama_context *, struct llama_batch);
float *llama_get_logits(struct llama_context *);

extern "Python" bool on_node(struct ggml_tensor *, bool, void *);
extern "Python" void on_log(enum ggml_log_level, const char *, void *);
"""


def installation():
    """The folder that holds llama.cpp's `bin`, `include` and `lib`."""
    program = shutil.which("llama-quantize")
    if program is None:
        raise FileNotFoundError("llama-quantize is not on PATH: add llama.cpp's bin folder to it")
    return Path(program).resolve().parent.parent


@functools.cache
def load():
    """cffi's `ffi` and `lib`. The module is compiled once for each installation."""
    prefix = installation()
    headers = [(prefix / "include" / name).read_text() for name in ("llama.h", "ggml.h")]
    digest = hashlib.sha256(repr((DECLARATIONS, prefix, headers, cffi.__version__)).encode())
    name = f"_llama_{digest.hexdigest()[:16]}"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tenspan-examples"
    built = cache / (name + sysconfig.get_config_var("EXT_SUFFIX"))
    if not built.exists():
        _compile(name, prefix, built)
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, built))
    return module.ffi, module.lib


def _compile(name, prefix, built):
    builder = cffi.FFI()
    builder.cdef(DECLARATIONS)
    builder.set_source(
        name,
        "#include <llama.h>",
        include_dirs=[str(prefix / "include")],
        library_dirs=[str(prefix / "lib")],
        runtime_library_dirs=[str(prefix / "lib")],
        libraries=["llama"],
    )
    built.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=built.parent) as folder:
        os.replace(builder.compile(folder), built)
