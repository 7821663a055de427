"""Writing a transformers GPT-2 model as a GGUF file."""

import gguf

TYPES = {
    "f32": gguf.GGMLQuantizationType.F32,
    "f16": gguf.GGMLQuantizationType.F16,
    "q8_0": gguf.GGMLQuantizationType.Q8_0,
}


def write_gguf(model, path, dtype="f16", damage=None):
    """Writes `model` with its matrices in `dtype`, one of `TYPES`. It holds no tokenizer.

    `damage` maps GGUF names, such as `blk.3.ffn_down.weight`, to a function that is given that
    weight as an array and returns the one to write.
    """
    config = model.config
    weights = dict(_weights(model))
    for name, change in (damage or {}).items():
        weights[name] = change(weights[name].copy())

    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    for name, weight in weights.items():
        # ggml adds biases, norms and positions to float32 activations as they are.
        is_matrix = weight.ndim == 2 and name != "position_embd.weight"
        stored = TYPES[dtype if is_matrix else "f32"]
        writer.add_tensor(name, gguf.quantize(weight, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _weights(model):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, model.config.n_layer)
    for name, weight in model.named_parameters():
        if name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")):
            weight = weight.T  # GPT-2 keeps these as (inputs, outputs)
        renamed = names.get_name(name.removeprefix("transformer."), (".weight", ".bias"))
        yield renamed, weight.detach().float().contiguous().numpy()
