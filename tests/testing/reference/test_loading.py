"""A golden comes from the checkpoint's own weights, or is refused."""

import json

import pytest

from tenspan import testing as tt
from tests.support.common import needs
from tests.support.models import SIZES, assert_greedy, decoder, seeded, small

pytestmark = pytest.mark.heavy
PROMPT = [3, 4, 5]
FP8 = {"quant_method": "fp8", "weight_block_size": [16, 16], "activation_scheme": "dynamic"}


def recorded(folder, **options):
    return tt.record(folder, [PROMPT], max_new_tokens=3, **options)[0]


def save(model, folder, edit=None, **config):
    """`edit(weights)` and `config` change the files."""
    model.save_pretrained(folder)
    files = needs("safetensors.torch")
    path = folder / "model.safetensors"
    weights = {name: t.clone() for name, t in files.load_file(path).items()}
    if edit is not None:
        edit(weights)
    files.save_file(weights, path, {"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))


@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.1.input_layernorm.weight"])
def test_a_missing_weight_is_named(name, tmp_path):
    save(decoder(), tmp_path, lambda weights: weights.pop(name))
    with pytest.raises(ValueError, match=f"lacks {name}, which would be filled with random"):
        recorded(tmp_path)


@pytest.mark.parametrize(
    ("built", "stated", "words"),
    [
        ({}, {"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({}, {"intermediate_size": 48}, "mismatch"),
        ({"attention_bias": True}, {"attention_bias": False}, r"without .*k_proj\.bias"),
    ],
)
def test_a_config_that_does_not_match_its_weights(built, stated, words, tmp_path):
    save(decoder(**built), tmp_path, **stated)
    with pytest.raises(ValueError, match=words):
        recorded(tmp_path)


def test_tied_weights_unused_heads_and_cut_off_layers_load(tmp_path):
    model = decoder(tie_word_embeddings=True)
    value_head = {"v_head.weight": needs("torch").ones(3)}
    save(model, tmp_path, lambda weights: weights.update(value_head), num_hidden_layers=1)
    del model.model.layers[1]
    assert_greedy(recorded(tmp_path), model, PROMPT)


def to_float8(weights, scales=True):
    torch = needs("torch")
    for name in [name for name, t in weights.items() if "layers" in name and t.ndim == 2]:
        weights[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
        if scales:
            blocks = [length // 16 for length in weights[name].shape]
            weights[f"{name}_scale_inv"] = torch.full(blocks, 1 / 64)


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
@pytest.mark.parametrize("config", [{}, {"quantization_config": {"quant_method": "unheard of"}}])
def test_scales_that_would_be_ignored_are_named(family, config, tmp_path):
    save(decoder(family), tmp_path, to_float8, **config)
    with pytest.raises(ValueError, match=r"would run without .*scale_inv"):
        recorded(tmp_path)


def test_8_bit_weights_without_scales_are_named(tmp_path):
    save(decoder(), tmp_path, lambda weights: to_float8(weights, scales=False))
    with pytest.raises(ValueError, match=r"no scales for the 8-bit .*down_proj"):
        recorded(tmp_path)


def test_an_fp8_checkpoint_is_dequantised_if_it_has_every_scale(tmp_path):
    needs("accelerate")
    if not hasattr(needs("transformers").FineGrainedFP8Config(), "dequantize"):
        pytest.skip("this transformers loads FP8 only on a GPU")
    model = decoder()
    for weight in model.model.layers.parameters():
        weight.data = (weight.data * 64).to(needs("torch").float8_e4m3fn).float() / 64
    save(model, tmp_path, to_float8, quantization_config=FP8)
    assert_greedy(recorded(tmp_path), model, PROMPT)

    def lose_a_scale(weights):
        to_float8(weights)
        del weights["model.layers.1.mlp.up_proj.weight_scale_inv"]

    save(model, tmp_path, lose_a_scale, quantization_config=FP8)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj"):
        recorded(tmp_path)


def test_a_config_that_asks_for_flash_attention_loads_without_it(tmp_path):
    save(model := decoder("Llama"), tmp_path, attn_implementation="flash_attention_2")
    assert_greedy(recorded(tmp_path), model, PROMPT)


def test_a_broken_generation_config_loses_no_end_token(tmp_path):
    save(small("decoder"), tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [1, 2,]}')
    with pytest.raises(OSError, match=r"generation_config\.json"):
        recorded(tmp_path)


def test_a_generation_config_without_an_end_token_leaves_it_to_the_config(tmp_path):
    save(small("decoder"), tmp_path)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6}')
    assert tt.record(tmp_path, [PROMPT], max_new_tokens=3).end_ids == (1,)


@pytest.mark.parametrize("kind", ["decoder", "encoder-decoder"])
def test_a_loaded_model_keeps_the_special_tokens_of_its_config(kind):
    model = small(kind)
    model.config.eos_token_id = end = recorded(model, ignore_eos=True).tokens[0]
    model.generation_config = needs("transformers").GenerationConfig(do_sample=False)
    golden = tt.record(model, [PROMPT], max_new_tokens=3)
    assert (golden.end_ids, golden[0].tokens) == ((end,), [end])
    (run := tt.Run([PROMPT], max_new_tokens=3)).add(0, [end])
    assert tt.score(model, run).end_ids == (end,)
    assert model.generation_config.eos_token_id is None


def with_vision(family):
    transformers = needs("transformers")
    vision = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
    text = SIZES | {"max_position_embeddings": 16, "head_dim": 16}
    if family == "Qwen2_5_VL":
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
        text["rope_scaling"] = {"type": "mrope", "mrope_section": [2, 3, 3]}
    else:
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=vision)
    config.vision_start_token_id = 63  # Qwen's checkpoints state it, and transformers 4 needs it
    return seeded(f"{family}ForConditionalGeneration", config)


@pytest.mark.parametrize("family", ["Mistral3", "Llava", "Qwen2_5_VL", "Gemma3"])
def test_a_vision_language_model_records_text(family, tmp_path):
    (model := with_vision(family)).save_pretrained(tmp_path)
    assert_greedy(recorded(tmp_path, ignore_eos=True), model, PROMPT)
    with pytest.raises(ValueError, match="17 positions"):
        tt.record(model, [PROMPT], max_new_tokens=15)


OWN_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path("ran").touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_checkpoints_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(modules := str(tmp_path / "modules"))
    monkeypatch.setattr(needs("transformers.dynamic_module_utils"), "HF_MODULES_CACHE", modules)
    monkeypatch.setattr("builtins.input", lambda _: "y")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    save(model := decoder(), folder := tmp_path / "model", model_type="own", auto_map=classes)
    (folder / "own.py").write_text(OWN_CODE)
    run = tt.record(model, [PROMPT], max_new_tokens=3)
    for make, given in [(tt.record, [PROMPT]), (tt.score, run)]:
        with pytest.raises(ValueError, match=r"trust_remote_code=True \(--trust-remote-code\)"):
            make(folder, given)
    assert not (tmp_path / "ran").exists()
    assert_greedy(recorded(folder, trust_remote_code=True), model, PROMPT)
    assert_greedy(tt.score(folder, run, trust_remote_code=True)[0], model, PROMPT)
    assert (tmp_path / "ran").exists()


def test_a_transformers_that_is_too_old_is_named(monkeypatch):
    model = decoder()
    monkeypatch.setattr(needs("transformers"), "__version__", "4.55.4")
    with pytest.raises(ImportError, match=r"transformers 4\.56 or later, not 4\.55\.4"):
        recorded(model)


def test_a_folder_that_does_not_exist_is_not_taken_for_a_name(tmp_path):
    needs("transformers")
    with pytest.raises(OSError, match="no such folder"):
        recorded(tmp_path / "model")


def test_a_folder_with_an_adapter_is_named_even_beside_the_merged_model(tmp_path):
    peft = needs("peft")
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    (tuned := peft.get_peft_model(decoder(), lora)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"an adapter.*load it with peft"):
        recorded(tmp_path)
    (merged := tuned.merge_and_unload()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"an adapter.*a folder of its own"):
        recorded(tmp_path)
    merged.save_pretrained(tmp_path / "merged")
    assert_greedy(recorded(tmp_path / "merged"), merged, PROMPT)


def test_shards_beside_an_older_save_are_refused(tmp_path):
    decoder(initializer_range=0.1).save_pretrained(tmp_path)
    (model := decoder()).save_pretrained(tmp_path, max_shard_size="40KB")
    with pytest.raises(ValueError, match="remove the older save"):
        recorded(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert_greedy(recorded(tmp_path), model, PROMPT)
