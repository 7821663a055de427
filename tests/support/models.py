"""Tiny seeded Hugging Face models and tokenizers, so that nothing is downloaded."""

import numpy as np

from tests.support.common import needs

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
WORDS = ["<pad>", "<s>", "</s>", "<unk>", "user", "assistant", "system", "the", "river", "café"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %} {{ m.role }} {{ m.content }} </s>{% endfor %}"
    "{% if add_generation_prompt %} assistant{% endif %}"
)


def seeded(name, config):
    needs("torch").manual_seed(3)
    return getattr(needs("transformers"), name)(config).eval()


def decoder(family="Llama", **changes):
    config = getattr(needs("transformers"), f"{family}Config")(**SIZES | changes)
    return seeded(f"{family}ForCausalLM", config)


def small(kind):
    """A GPT-2 or a T5 of 8 tokens, few enough for an exhaustive search."""
    transformers = needs("transformers")
    ids = {"vocab_size": 8, "eos_token_id": 1, "pad_token_id": 0, "bos_token_id": 1}
    if kind == "decoder":
        sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}
        config = transformers.GPT2Config(initializer_range=0.5, **sizes, **ids)
        return seeded("GPT2LMHeadModel", config)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(decoder_start_token_id=0, **sizes, **ids)
    return seeded("T5ForConditionalGeneration", config)


def tokenizer(adds="<s> $A", template=TEMPLATE):
    """It knows `WORDS`, and `adds` says which special tokens it puts around a text."""
    tokenizers = needs("tokenizers")
    ids = {word: n for n, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        single=adds, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return needs("transformers").PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def next_logits(model, prompt, tokens):
    """Without a cache, and without `generate`."""
    batch = needs("torch").tensor
    if model.config.is_encoder_decoder:
        result = model(input_ids=batch([prompt]), decoder_input_ids=batch([[0, *tokens]]))
    else:
        result = model(input_ids=batch([prompt + tokens]))
    return result.logits[0, -1].detach().numpy()


def assert_greedy(output, model, prompt):
    """Each row of `output` is the model's for the tokens before it, and chose its token."""
    rows = [next_logits(model, prompt, output.tokens[:n]) for n in range(len(output.tokens))]
    np.testing.assert_allclose(output.logits.to("cpu").to_numpy(), rows, atol=1e-4)
    assert output.tokens == np.argmax(rows, axis=1).tolist()
