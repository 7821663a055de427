"""Writing a transformers GPT-2, GPT-NeoX or Llama model as a GGUF file."""

import json

import gguf

TYPES = {
    "f32": gguf.GGMLQuantizationType.F32,
    "f16": gguf.GGMLQuantizationType.F16,
    "bf16": gguf.GGMLQuantizationType.BF16,
    "q8_0": gguf.GGMLQuantizationType.Q8_0,
    "q4_0": gguf.GGMLQuantizationType.Q4_0,
}
ARCHITECTURES = {
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "gpt_neox": gguf.MODEL_ARCH.GPTNEOX,
    "llama": gguf.MODEL_ARCH.LLAMA,
}
# llama.cpp knows each way of splitting a text into words by a name.
PRE_TOKENIZERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}


def write_gguf(model, path, dtype="f16", damage=None, tokenizer=None):
    """Writes `model` with its matrices in `dtype`, one of `TYPES`.

    A server also needs `tokenizer`, a byte-level BPE, which is written with its chat template.
    `damage` maps GGUF names, such as `blk.3.ffn_down.weight`, to a function that is given that
    weight as an array and returns the one to write.
    """
    config = model.config
    if config.model_type not in ARCHITECTURES:
        raise ValueError(f"this converts {', '.join(ARCHITECTURES)}, not {config.model_type}")
    if config.model_type != "gpt2" and config.rope_parameters["rope_type"] != "default":
        raise ValueError("this converts no rope scaling: use llama.cpp's convert_hf_to_gguf.py")
    weights = dict(_weights(model))
    for name, change in (damage or {}).items():
        weights[name] = change(weights[name].copy())

    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config.model_type]])
    _add_settings(writer, config)
    if tokenizer is None:
        writer.add_tokenizer_model("none")
    else:
        _add_tokenizer(writer, tokenizer, config)
    for name, weight in weights.items():
        stored = TYPES[_stored_type(name, weight, dtype)]
        writer.add_tensor(name, gguf.quantize(weight, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_settings(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_vocab_size(config.vocab_size)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.model_type == "gpt_neox":
        head_size = config.hidden_size // config.num_attention_heads
        rotated = int(head_size * config.rope_parameters["partial_rotary_factor"])
        writer.add_rope_dimension_count(rotated)
        writer.add_parallel_residual(config.use_parallel_residual)
        writer.add_layer_norm_eps(config.layer_norm_eps)
    else:
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
        writer.add_rope_dimension_count(config.head_dim)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _add_tokenizer(writer, tokenizer, config):
    saved = json.loads(tokenizer.backend_tokenizer.to_str())
    splitter = saved["pre_tokenizer"] or {"type": None}
    splits = tuple(step["type"] for step in splitter.get("pretokenizers", [splitter]))
    if saved["model"]["type"] != "BPE" or splits not in PRE_TOKENIZERS:
        raise ValueError("this converts tokenizers like GPT-2's: use convert_hf_to_gguf.py")
    # The embedding may have more rows than the tokenizer has tokens.
    tokens = [f"[PAD{token}]" for token in range(config.vocab_size)]
    types = [gguf.TokenType.UNUSED] * config.vocab_size
    for text, token in tokenizer.get_vocab().items():
        tokens[token], types[token] = text, gguf.TokenType.NORMAL
    for added in saved["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        types[added["id"]] = kind

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(PRE_TOKENIZERS[splits])
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in saved["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _stored_type(name, weight, dtype):
    # ggml adds biases, norms and positions to float32 activations as they are.
    if weight.ndim != 2 or name == "position_embd.weight":
        return "f32"
    # As llama-quantize does, this spares the head, which may be the embedding too.
    if dtype == "q4_0" and name in ("output.weight", "token_embd.weight"):
        return "q8_0"
    return dtype


def _weights(model):
    config = model.config
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    for name, weight in model.named_parameters():
        renamed = names.get_name(name.removeprefix("transformer."), (".weight", ".bias"))
        yield renamed, _rearranged(config, name, weight).detach().float().contiguous().numpy()


def _rearranged(config, name, weight):
    layer, kind = name.split(".")[-2:]
    if layer in ("c_attn", "c_proj", "c_fc") and kind == "weight":
        return weight.T  # GPT-2 keeps these as (inputs, outputs)
    if layer == "query_key_value":
        # GPT-NeoX keeps each head's Q, K and V together, and llama.cpp wants all of Q first.
        return (
            weight.unflatten(0, (config.num_attention_heads, 3, -1)).transpose(0, 1).flatten(0, 2)
        )
    if layer in ("q_proj", "k_proj"):
        # transformers rotates a head's first half with its second, and llama.cpp neighbours.
        return weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    return weight
