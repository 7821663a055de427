"""A golden has the precision that was asked for, whatever the process or the caller has set."""

import copy

import numpy as np
import pytest

import tenspan as ts
from tenspan import testing as tt
from tests.support.common import needs, run_python
from tests.support.models import decoder, seeded, small
from tests.support.runs import assert_same

pytestmark = pytest.mark.heavy
PROMPTS = [[3, 4, 5, 6]]
LONG = np.random.default_rng(0).integers(2, 8, (1, 300)).tolist()


def test_autocast_and_the_default_dtype_do_not_reach_a_golden():
    torch, model = needs("torch"), decoder()
    golden = tt.record(model, PROMPTS, max_new_tokens=3)
    scored = tt.score(model, golden)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"):
            assert_same(tt.record(model, PROMPTS, max_new_tokens=3), golden)
            assert_same(tt.score(model, golden), scored)
            assert torch.is_autocast_enabled("cpu")
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)


def test_tf32_is_off_inside_and_as_it_was_afterwards():
    """In a process of its own, as torch has no way back to its first settings."""
    if not hasattr(needs("torch").backends, "fp32_precision"):
        pytest.skip("this torch has only the global switches")
    run_python("""
        import torch
        from tenspan.testing.reference.precision import full_precision

        b = torch.backends

        def state():
            found = [s.fp32_precision for s in (b.cuda.matmul, b.cudnn.conv, b.mkldnn.matmul)]
            for read in (torch.get_float32_matmul_precision, lambda: b.cudnn.allow_tf32):
                try:
                    found.append(read())
                except RuntimeError:
                    found.append("mixed")
            return found

        def check():
            before = state()
            with full_precision(torch.device("cpu")):
                assert state()[:4] == ["ieee", "ieee", "ieee", "highest"], state()
            assert state() == before, (state(), before)

        check()
        b.fp32_precision = "tf32"
        check()
        b.fp32_precision = "none"
        assert b.cuda.matmul.fp32_precision == "none"
        b.cuda.matmul.fp32_precision = "tf32"
        check()
        for level in ("high", "medium"):
            torch.set_float32_matmul_precision(level)
            check()
        b.cuda.matmul.allow_tf32 = True
        check()
        b.cudnn.allow_tf32 = False
        check()
    """)


def test_the_model_runs_without_tf32():
    torch, model, seen = needs("torch"), decoder(), set()
    model.lm_head.register_forward_hook(lambda *_: seen.add(torch.backends.cuda.matmul.allow_tf32))
    torch.set_float32_matmul_precision("high")
    try:
        tt.score(model, tt.record(model, PROMPTS, max_new_tokens=2))
        assert (seen, torch.get_float32_matmul_precision()) == ({False}, "high")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.gpu
def test_a_golden_from_a_gpu_is_true_float32():
    torch, model = needs("torch"), decoder(hidden_size=256, initializer_range=0.05)
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast("cuda"):
            golden = tt.record(model, LONG, max_new_tokens=2, device="cuda")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (golden[0].logits.device.kind, model.device.type) == ("cuda", "cpu")
    expected = model(torch.tensor(LONG)).logits[0].detach()
    # TF32 would be off by about 1e-3.
    ts.compare(golden[0].context_logits.to("cpu"), expected, atol=1e-4, rtol=0).check()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("kind", ["rotary", "encoder-decoder"])
def test_a_model_and_its_folder_give_one_golden(kind, dtype, tmp_path):
    """Loading keeps rotary frequencies in float32, and for float16 also T5's `wo`."""
    model = decoder() if kind == "rotary" else small(kind)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    model.save_pretrained(tmp_path)
    expected = tt.record(tmp_path, LONG, max_new_tokens=2, dtype=dtype)
    assert_same(tt.record(model, LONG, max_new_tokens=2, dtype=dtype), expected)

    before = copy.deepcopy(dict(model.bfloat16().named_buffers()))  # the caller rounds them
    assert_same(tt.record(model, LONG, max_new_tokens=2, dtype=dtype), expected)
    needs("torch").testing.assert_close(dict(model.named_buffers()), before, atol=0, rtol=0)


def test_a_model_of_mixed_dtypes_is_widened_whole():
    model = decoder()
    model.model.layers[1].bfloat16()
    golden = tt.record(model, PROMPTS, max_new_tokens=2)
    assert_same(golden, tt.record(model.float(), PROMPTS, max_new_tokens=2))


def test_the_autocast_that_training_leaves_does_not_reach_a_golden():
    accelerate = needs("accelerate")
    trained = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(decoder())
    accelerate.state.AcceleratorState._reset_state(True)
    forward = trained.forward
    assert_same(tt.record(trained, PROMPTS), tt.record(decoder(), PROMPTS))
    assert trained.forward is forward


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("part", ["forward", "model", "whole"])
def test_a_compiled_model_gives_the_plain_models_golden(dtype, part):
    torch = needs("torch")
    plain, compiled = (decoder().to(getattr(torch, dtype)) for _ in range(2))
    wrapped = torch.compile(getattr(compiled, part, compiled), backend=lambda *_: 1 / 0)
    if part == "whole":
        compiled = wrapped
    else:
        setattr(compiled, part, wrapped)
    assert_same(*(tt.record(model, PROMPTS, max_new_tokens=3) for model in (compiled, plain)))


def test_a_forward_that_was_compiled_and_then_trained_gives_the_plain_models_golden():
    accelerate, model = needs("accelerate"), decoder().bfloat16()
    model.forward = needs("torch").compile(model.forward, backend=lambda *_: 1 / 0)
    trained = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    accelerate.state.AcceleratorState._reset_state(True)
    assert_same(*(tt.record(each, PROMPTS) for each in (trained, decoder().bfloat16())))


def test_another_wrapper_that_sets_the_precision_is_refused():
    model = decoder()
    model.forward = needs("torch").autocast("cpu")(model.forward)
    with pytest.raises(ValueError, match="turns on autocast or runs another model"):
        tt.record(model, PROMPTS)


@pytest.mark.parametrize("name", ["", "model.layers.1.mlp"])
def test_a_wrapper_that_would_run_the_16_bit_original_is_refused(name):
    model = decoder().bfloat16()
    part = model.get_submodule(name)
    forward = part.forward
    part.forward = lambda *args, **kwargs: forward(*args, **kwargs)
    with pytest.raises(ValueError, match=f"{name or 'LlamaForCausalLM'} has a wrapped forward"):
        tt.record(model, PROMPTS)


def test_a_layer_that_is_skipped_or_watched_is_copied():
    model, plain = decoder().bfloat16(), decoder().bfloat16().float()
    for each in (model, plain):
        each.model.layers[0].mlp.forward = lambda states: states
    model.seen = []
    with model.lm_head.register_forward_hook(lambda *call: model.seen.append(call[2])):
        model(needs("torch").tensor(PROMPTS[:1]))
    assert_same(tt.record(model, PROMPTS), tt.record(plain, PROMPTS))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_wrapper_of_generate_does_not_decode_the_golden(dtype):
    model, plain = (decoder().to(getattr(needs("torch"), dtype)) for _ in range(2))
    generate = model.generate
    model.generate = wrapper = lambda **given: generate(**given, repetition_penalty=0.1)
    assert_same(tt.record(model, PROMPTS), tt.record(plain, PROMPTS))
    assert model.generate is wrapper


def test_a_failure_says_that_the_goldens_model_had_been_rounded():
    run = tt.record(decoder(), PROMPTS, precisions=())
    golden = tt.record(decoder().bfloat16(), PROMPTS, precisions=["fp32"])
    assert "had been loaded in bfloat16" in str(tt.verify(golden, run, "fp32"))
    assert "had been loaded" not in str(tt.verify(run, golden, "fp32"))


def test_a_rotary_module_of_ones_own_gets_its_frequencies_back():
    torch = needs("torch")

    class Rotary(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("inv_freq", 1e4 ** -(torch.arange(8) / 8))

        def forward(self, states, position_ids):
            angles = (position_ids[..., None] * self.inv_freq.float()).repeat(1, 1, 2)
            return angles.cos().to(states.dtype), angles.sin().to(states.dtype)

    class Ported(needs("transformers").LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.model.rotary_emb = Rotary()

    plain = decoder().bfloat16()
    ported = Ported(plain.config).bfloat16()
    ported.load_state_dict(plain.state_dict(), strict=False)
    goldens = [tt.record(each, LONG, max_new_tokens=1) for each in (ported, plain)]
    np.testing.assert_allclose(*(golden[0].logits.to_numpy() for golden in goldens), atol=1e-4)


def with_computed_tensors(family):
    transformers = needs("transformers")
    if family == "Gemma":
        return decoder(family, head_dim=16)  # It scales its embeddings by the root of 32.
    if family == "GPTJ":  # transformers 4 keeps its table and its scale as plain attributes.
        sizes = {"n_embd": 48, "n_head": 2, "n_layer": 1, "rotary_dim": 16, "vocab_size": 64}
        return seeded("GPTJForCausalLM", transformers.GPTJConfig(**sizes))
    if family == "XGLM":
        sizes = {"d_model": 32, "ffn_dim": 32, "num_layers": 1, "attention_heads": 2}
        return seeded("XGLMForCausalLM", transformers.XGLMConfig(vocab_size=64, **sizes))
    sizes = {"vocab_size": 64, "d_model": 32, "pad_token_id": 0, "decoder_start_token_id": 0}
    sizes |= {
        f"{side}_{name}": 2
        for side in ("encoder", "decoder")
        for name in ("layers", "attention_heads", "ffn_dim")
    }
    return seeded("MarianMTModel", transformers.MarianConfig(**sizes))


@pytest.mark.parametrize("family", ["Gemma", "GPTJ", "XGLM", "Marian"])
@pytest.mark.parametrize("cast", ["bfloat16", "float"])
def test_what_a_model_computes_as_it_loads_is_not_left_rounded(family, cast, tmp_path):
    torch, model = needs("torch"), with_computed_tensors(family)
    model.bfloat16().save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16).bfloat16()
    getattr(loaded, cast)()
    goldens = [tt.record(each, PROMPTS, max_new_tokens=3) for each in (loaded, tmp_path)]
    np.testing.assert_array_equal(*(golden[0].logits.to_numpy() for golden in goldens))


def test_an_embedding_that_peft_wraps_gets_its_scale_back(tmp_path):
    peft, model = needs("peft"), with_computed_tensors("Gemma").bfloat16()
    model.save_pretrained(tmp_path)
    lora = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens"])
    goldens = [tt.record(each, PROMPTS) for each in (peft.get_peft_model(model, lora), tmp_path)]
    np.testing.assert_allclose(*(golden[0].logits.to_numpy() for golden in goldens), atol=1e-5)


def test_a_pruned_model_in_16_bits_gives_the_golden_of_its_pruned_weights():
    prune, models = needs("torch.nn.utils.prune"), [decoder().bfloat16() for _ in range(2)]
    for model in models:
        prune.l1_unstructured(model.model.layers[0].mlp.up_proj, "weight", amount=0.5)
    prune.remove(models[1].model.layers[0].mlp.up_proj, "weight")
    assert_same(*(tt.record(model, PROMPTS, precisions=()) for model in models))


def test_a_model_that_cannot_be_built_again_is_refused_only_in_16_bits():
    class WithOption(needs("transformers").XGLMForCausalLM):
        def __init__(self, config, option):
            super().__init__(config)

    model = WithOption(with_computed_tensors("XGLM").config, 1)
    assert len(tt.record(model, PROMPTS, max_new_tokens=1)[0].tokens) == 1
    with pytest.raises(ValueError, match=r"rounded model\.embed_positions.* load the model in"):
        tt.record(model.bfloat16(), PROMPTS)


def test_an_offloaded_model_in_16_bits_is_refused(tmp_path):
    model = needs("accelerate").disk_offload(decoder().bfloat16(), tmp_path, "cpu")
    with pytest.raises(ValueError, match="offloaded model cannot be converted: load it in"):
        tt.record(model, PROMPTS)
