"""Quantising a checkpoint by llama-quantize, to FP8 in blocks, and by compressed-tensors."""

import copy
import json
import subprocess

import torch
from safetensors.torch import load_file, save_file

BLOCK = 128


def llama_quantize(source, target, kind):
    subprocess.run(["llama-quantize", source, target, kind], check=True, capture_output=True)
    return target


def save_block_fp8(model, folder):
    """As DeepSeek and Qwen publish theirs: each block of a layer's matrix has a scale."""
    model.save_pretrained(folder)

    def quantise(tensors):
        for name, weight in list(tensors.items()):
            if ".layers." in name and weight.ndim == 2:
                tensors[name], tensors[f"{name}_scale_inv"] = _in_blocks(weight.float())

    edit_checkpoint(folder, quantise)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _in_blocks(weight):
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], BLOCK, ceil_mode=True)[0]
    scales = peaks / torch.finfo(torch.float8_e4m3fn).max
    spread = scales.kron(torch.ones(BLOCK, BLOCK))[: len(weight), : weight.shape[1]]
    return (weight / spread).to(torch.float8_e4m3fn), scales


def save_compressed(model, folder, **weights):
    """`weights` are compressed-tensors' `QuantizationArgs`. Values go to the nearest code."""
    from compressed_tensors import ModelCompressor, quantization

    model = copy.deepcopy(model)
    arguments = quantization.QuantizationArgs(**weights)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    config = quantization.QuantizationConfig(config_groups={"layers": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.data.view(*module.weight_scale.shape, -1)
            scale, zero = quantization.utils.calculate_qparams(*groups.aminmax(dim=-1), arguments)
            module.weight_scale.data = scale.to(module.weight_scale.dtype)
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zero.to(module.weight_zero_point.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


def edit_checkpoint(folder, change):
    """`change` is given the checkpoint's tensors, as a dict to edit."""
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
