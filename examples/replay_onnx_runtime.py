"""An ONNX export of MiniLM: its intermediate outputs pass, and two damaged layers are named.

python examples/replay_onnx_runtime.py OUTPUT_FOLDER

It needs onnx, onnxruntime and transformers.
"""

import sys
import warnings
from pathlib import Path

import onnx
import onnxruntime
import torch
from transformers import AutoModel, AutoTokenizer

from tenspan.testing import replay

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["The export gave the same vectors as the original, until it did not.", "A short one."]
DAMAGE = {
    "/encoder/layer.1/attention/output/dense/MatMul": lambda weight: weight.T,
    "/encoder/layer.4/intermediate/dense/MatMul": lambda weight: weight * 1.05,
}


class Positional(torch.nn.Module):
    """The exporter passes its inputs by position, and wants tensors back."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask=attention_mask).to_tuple()


def export(model, inputs, path):
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        arguments = tuple(inputs.values())
        torch.onnx.export(
            Positional(model).eval(), arguments, path, input_names=[*inputs], dynamo=False
        )
    return onnx.load(path)


def damage(exported):
    weights = {weight.name: weight for weight in exported.graph.initializer}
    nodes = {node.name.removeprefix("/model"): node for node in exported.graph.node}
    for name, change in DAMAGE.items():
        weight = weights[nodes[name].input[1]]
        changed = change(onnx.numpy_helper.to_array(weight))
        weight.CopyFrom(onnx.numpy_helper.from_array(changed, weight.name))


def intermediate_outputs(exported, inputs):
    """What every node computes, under the exporter's name for it."""
    probed = onnx.ModelProto()
    probed.CopyFrom(exported)
    names = [
        name for node in probed.graph.node if node.op_type != "Constant" for name in node.output
    ]
    del probed.graph.output[:]
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = onnxruntime.InferenceSession(probed.SerializeToString())
    outputs = session.run(names, {name: t.numpy() for name, t in inputs.items()})
    return dict(zip(names, outputs, strict=True))


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    exported = export(model, inputs, folder / "model.onnx")
    print(f"correct: {replay(model, intermediate_outputs(exported, inputs), inputs=inputs)}\n")
    damage(exported)
    print(f"damaged: {replay(model, intermediate_outputs(exported, inputs), inputs=inputs)}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
