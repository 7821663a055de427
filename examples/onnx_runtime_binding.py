"""Runs MiniLM in ONNX Runtime on tenspan's memory, and checks it against the model in torch.

Needs onnxruntime, torch and transformers, and downloads both models.
"""

import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModel, AutoTokenizer

import tenspan as ts

ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
TORCH_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["The cache grows by one row for each token.", "Nothing is copied."]


def bind(method, name: str, t: ts.Tensor, *, writable: bool) -> None:
    # ONNX Runtime would allocate an output of its own for a null address.
    address = ts.data_ptr(t, writable=writable, allow_null=False)
    method(name, "cpu", 0, t.dtype.onnx, t.shape, address)


def main() -> None:
    batch = AutoTokenizer.from_pretrained(TORCH_MODEL)(SENTENCES, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = AutoModel.from_pretrained(TORCH_MODEL)(**batch).last_hidden_state

    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"))
    binding = session.io_binding()
    inputs = {name: ts.asarray(values) for name, values in batch.items()}  # torch's own memory
    for name, t in inputs.items():
        bind(binding.bind_input, name, t, writable=False)
    output = ts.full(expected.shape, float("nan"))  # an element left unwritten cannot pass
    bind(binding.bind_output, "last_hidden_state", output, writable=True)
    session.run_with_iobinding(binding)

    print("written in place:", binding.get_outputs()[0].data_ptr() == output.ptr)
    report = ts.compare(output, expected, atol=1e-4)
    print(report)
    report.check()


if __name__ == "__main__":
    main()
