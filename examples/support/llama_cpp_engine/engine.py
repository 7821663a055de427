"""Running a GGUF model in llama.cpp, and seeing its memory as tensors."""

import functools
import os
import sys

import tenspan as ts

from . import binding


class Engine:
    """One sequence of up to `context` tokens on the CPU. Use it in a `with` block.

    `on_node(name, tensor)` is called with each graph node that `wanted(name)` accepts, just after
    it is computed. ggml reuses that memory at once, so the callback must copy what it keeps.
    """

    def __init__(self, path, *, context=256, on_node=None, wanted=lambda name: True):
        self._ffi, self._lib = ffi, lib = _started()
        self._on_node, self._wanted, self._failure = on_node, wanted, None
        self._max_tokens = context

        model_options = lib.llama_model_default_params()
        model_options.n_gpu_layers = 0
        self._model = lib.llama_model_load_from_file(os.fsencode(path), model_options)
        if self._model == ffi.NULL:
            raise ValueError(f"llama.cpp cannot load {path}")
        self.vocab_size = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(self._model))

        options = lib.llama_context_default_params()
        options.n_ctx = options.n_batch = options.n_ubatch = context
        options.n_threads = options.n_threads_batch = ts.get_num_threads()
        if on_node is not None:
            options.cb_eval = lib.on_node
            options.cb_eval_user_data = self._handle = ffi.new_handle(self)
        self._context = lib.llama_init_from_model(self._model, options)
        if self._context == ffi.NULL:
            lib.llama_model_free(self._model)
            raise ValueError(f"llama.cpp cannot make a context of {context} tokens for {path}")

    def decode(self, tokens):
        """Appends `tokens` to the sequence. Gives their logits, of shape (tokens, vocab_size)."""
        ffi, lib = self._ffi, self._lib
        if not 0 < len(tokens) <= self._max_tokens:  # llama.cpp would abort the process
            raise ValueError(f"decode takes 1 to {self._max_tokens} tokens, not {len(tokens)}")
        ids = ffi.new("int32_t[]", [int(token) for token in tokens])
        batch = lib.llama_batch_get_one(ids, len(ids))
        batch.logits = _every_row = ffi.new("int8_t[]", [1] * len(ids))
        status = lib.llama_decode(self._open_context(), batch)
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure
        if status != 0:
            raise RuntimeError(f"llama_decode failed with status {status}")
        logits = lib.llama_get_logits(self._context)
        # The next call overwrites this buffer.
        return ts.from_blob(logits, (len(ids), self.vocab_size), ts.float32).copy()

    def reset(self):
        """Starts a new sequence."""
        self._lib.llama_memory_clear(self._lib.llama_get_memory(self._open_context()), True)

    def close(self):
        if self._context is not None:
            self._lib.llama_free(self._context)
            self._lib.llama_model_free(self._model)
            self._context = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _open_context(self):
        if self._context is None:
            raise ValueError("this engine is closed")
        return self._context

    def _visit(self, node, ask):
        """ggml first asks whether to stop after a node, then calls again with its data."""
        name = self._ffi.string(node.name).decode()
        try:
            if ask:
                return bool(self._wanted(name))
            self._on_node(name, _wrap(self._lib, node))
        except BaseException as failure:  # it cannot cross C, so decode raises it
            self._failure = self._failure or failure
        return self._failure is None


def _wrap(lib, node):
    dtypes = {
        lib.GGML_TYPE_F32: ts.float32,
        lib.GGML_TYPE_F16: ts.float16,
        lib.GGML_TYPE_BF16: ts.bfloat16,
        lib.GGML_TYPE_I32: ts.int32,
    }
    # ggml lists axes fastest first, with strides in bytes.
    shape, strides = list(node.ne)[::-1], list(node.nb)[::-1]
    return ts.from_blob(node.data, shape, dtypes[node.type], byte_strides=strides, readonly=True)


@functools.cache
def _started():
    ffi, lib = binding.load()

    @ffi.def_extern()
    def on_node(node, ask, engine):
        return ffi.from_handle(engine)._visit(node, ask)

    @ffi.def_extern()
    def on_log(level, text, _):
        if level == lib.GGML_LOG_LEVEL_ERROR:
            sys.stderr.write(ffi.string(text).decode())

    lib.llama_log_set(lib.on_log, ffi.NULL)
    lib.llama_backend_init()
    return ffi, lib
