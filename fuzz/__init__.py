"""Fuzzing of tenspan's own parsers: `python -m fuzz [TARGET ...] [--seconds N]`.

A target is a module with `seeds()`, which yields sound inputs, and `check(data, folder)`, which
returns whether tenspan accepted `data`, and raises if it did anything but read it right or refuse
it clearly. It touches nothing outside `folder`.
"""

TARGETS = (
    "npy_file",
    "npz_file",
    "safetensors_file",
    "checkpoint_index",
    "raw_dump",
    "run_file",
    "run_folder",
    "trtllm_files",
    "share_handle",
    "pickled_tensor",
)
