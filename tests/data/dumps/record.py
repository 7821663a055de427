"""Writes the dumps in this folder: `PYTHONPATH=examples python tests/data/dumps/record.py`."""

from pathlib import Path

import torch
from support import planted_faults as faults
from transformers import AutoModel, AutoTokenizer

from tenspan.testing import Trace

MODEL = "distilbert/distilgpt2"
PROMPT = "The first bad layer of a port is"


def record(model, name):
    with (
        torch.no_grad(),
        Trace().watch(model, only=["h.?.attn", "h.?.mlp", "h.?", "ln_f"]) as trace,
    ):
        model(tokens)
    trace.save(Path(__file__).parent / name, metadata={"model": MODEL, "prompt": PROMPT})


tokens = AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt").input_ids
model = AutoModel.from_pretrained(MODEL, dtype=torch.float32)
record(model, "float32.safetensors")
record(model.to(torch.bfloat16), "bfloat16.safetensors")
with faults.planted(model, "h.3.mlp.c_proj", faults.missing_bias):
    record(model, "bfloat16_missing_bias.safetensors")
