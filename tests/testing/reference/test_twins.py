"""The twins and canaries that `record` and `score` run, against real dtypes and real formats."""

import copy

import numpy as np
import pytest

from tenspan import testing as tt
from tenspan.testing.runs import held_top_rows
from tests.support import engine, models
from tests.support.common import needs
from tests.support.engine import PROMPTS, generate, in_dtype, reference

pytestmark = pytest.mark.heavy


def errors(golden, name):
    return np.concatenate([held_top_rows(golden[key]).arrays[name] for key in golden]).astype(float)


def record(model, **options):
    return tt.record(model, PROMPTS[:3], max_new_tokens=6, ignore_eos=True, **options)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("GPTNeoX", {}),
        ("Phi3", {}),
        ("Gemma2", {"head_dim": 16}),
        ("OPT", {"word_embed_proj_dim": 64, "ffn_dim": 128}),
        ("Falcon", {}),
        ("Bloom", {}),
    ],
)
def test_a_twin_is_as_noisy_as_the_model_in_that_dtype(family, changes):
    model = reference(family, **changes)
    golden = tt.record(
        model, PROMPTS, max_new_tokens=8, ignore_eos=True, precisions=["bf16", "w4a16"]
    )
    run = tt.score(model, golden, dtype="bfloat16")
    assert 0.7 < tt.verify(golden, run, "bf16").noise_ratio < 1.4
    assert errors(golden, "twin.w4a16").std() > 5 * errors(golden, "twin.bf16").std()


@pytest.mark.parametrize(("format", "precision"), [("Q8_0", "w8a16"), ("Q4_0", "w4a16")])
def test_a_quantised_twin_is_about_as_noisy_as_a_real_format(format, precision):
    gguf, model = needs("gguf"), copy.deepcopy(reference())
    stored = getattr(gguf.GGMLQuantizationType, format)
    for weight in model.model.layers.parameters():
        if weight.ndim == 2:
            values = gguf.dequantize(gguf.quantize(weight.detach().numpy(), stored), stored)
            weight.data = needs("torch").from_numpy(values)
    # A shorter run barely shows a lost window beside 4-bit rounding, and may be inconclusive.
    run = generate(in_dtype(model, "bfloat16"), steps=32)
    golden = tt.score(reference(), run, precisions=["fp16", precision])
    (report := tt.verify(golden, run, precision)).check()
    assert 0.6 < report.noise_ratio < 1.2
    assert tt.verify(golden, run, "fp16").verdict == "fail"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("positions", {"inputs": engine.next_position}),
        ("temperature", {"process": lambda row, seen: row / 1.05}),
        (
            "slot",
            {"inputs": lambda p, n: {"attention_mask": [k != len(p) // 2 for k in range(n + 1)]}},
        ),
    ],
)
def test_a_canary_has_the_errors_of_its_fault_in_cached_decoding(name, options):
    check_canary(name, reference(), generate(reference(), ["logits"], **options))


def with_scaled_layer(model):
    layer, forward = model.model.layers[1], model.model.layers[1].forward

    def scaled(hidden, *args, **kwargs):
        return hidden.lerp(forward(hidden, *args, **kwargs), 1.05)

    layer.forward = scaled


def with_sharper_attention(model):
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= 1.05


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("layer", with_scaled_layer),
        ("attention", with_sharper_attention),
        ("epsilon", {"rms_norm_eps": 1e-6 + 1e-4}),
        ("rope", {"rope_theta": 8000.0}),
    ],
)
def test_a_canary_has_the_errors_of_a_model_with_its_fault(name, change, attention):
    model = copy.deepcopy(reference(rope_theta=10000.0))
    model.set_attn_implementation(attention)
    faulty = copy.deepcopy(model if callable(change) else reference(**change))
    if callable(change):
        change(faulty)
    check_canary(name, model, generate(faulty, ["logits"], steps=4), least=0.01)


def check_canary(name, model, run, least=0.05):
    golden = tt.score(model, run)
    for key in run:
        rows = held_top_rows(golden[key])
        log_probs = run[key].logits.to_torch().log_softmax(-1).numpy()
        actual = (np.take_along_axis(log_probs, rows.tokens, 1) - rows.log_probs)[:, :20]
        assert abs(actual).max() > least
        np.testing.assert_allclose(rows.canaries[name].astype(float), actual, rtol=0.01, atol=2e-3)


def test_batches_of_twins_do_not_mix_their_requests():
    together = record(reference())
    for request, prompt in together.prompts.items():
        alone = tt.record(reference(), [prompt], max_new_tokens=6, ignore_eos=True)
        for name, expected in held_top_rows(alone[0]).canaries.items():
            actual = held_top_rows(together[request]).canaries[name]
            np.testing.assert_allclose(
                actual.astype(float), expected.astype(float), rtol=0.02, atol=1e-3
            )


def test_the_model_is_left_as_it_was_and_is_never_copied(monkeypatch):
    model = models.decoder()
    before = {name: t.clone() for name, t in model.state_dict().items()}
    monkeypatch.setattr(type(model), "__deepcopy__", None, raising=False)
    tt.record(model, [[3, 4, 5]], max_new_tokens=3, precisions=["fp32", "fp8", "w4a16"])
    assert all(
        t.equal(before[name]) and t.dtype == before[name].dtype
        for name, t in model.state_dict().items()
    )


def test_a_twin_that_overflows_is_skipped():
    model = copy.deepcopy(reference())
    for layer in model.model.layers:  # Eager attention overflows before it scales its scores.
        layer.self_attn.q_proj.weight.data *= 100
        layer.self_attn.k_proj.weight.data *= 100
    eager, fused = errors(record(model), "twin.fp16").transpose(1, 0, 2)
    assert np.isnan(eager).all()
    assert np.isfinite(fused).all()

    model.model.embed_tokens.weight.data *= 1e6
    with pytest.warns(RuntimeWarning, match="no noise for fp16, in which this model overflows"):
        golden = record(model)
    assert list(held_top_rows(golden[0]).twins) == ["bf16"]


def test_a_precision_that_cannot_run_is_left_out_alone():
    model = copy.deepcopy(reference())

    def refuse(module, inputs):
        if inputs[0].dtype == needs("torch").float16:
            raise RuntimeError("no kernel")

    model.model.layers[1].mlp.register_forward_pre_hook(refuse)
    with pytest.warns(RuntimeWarning, match="no noise for fp16, because .* no kernel"):
        rows = held_top_rows(tt.record(model, [[3, 4, 5]], max_new_tokens=3)[0])
    assert list(rows.twins) == ["bf16"]
    assert "weights" in rows.canaries
    with pytest.raises(ValueError, match="leave out fp16"):
        tt.record(model, [[3, 4, 5]], max_new_tokens=3, precisions=["bf16", "fp16"])


def without_twins(error):
    model = copy.deepcopy(reference())

    def refuse(module, inputs):
        if inputs[0].itemsize < 4:
            raise error

    model.model.norm.register_forward_pre_hook(refuse)
    return model


def test_only_the_default_precisions_give_way_where_no_twin_can_run():
    model = without_twins(RuntimeError("this kernel takes float32"))
    with pytest.warns(RuntimeWarning, match="no noise.*this kernel takes float32"):
        assert held_top_rows(record(model)[0]) is None
    with pytest.raises(ValueError, match=r"this kernel takes float32.*precisions=\(\)"):
        record(model, precisions=["bf16"])


def test_a_canary_that_cannot_run_costs_no_other_noise():
    def refuse(module, inputs):
        if module.variance_epsilon != 1e-6:
            raise RuntimeError("this kernel has one epsilon")

    model = copy.deepcopy(reference())
    model.model.norm.register_forward_pre_hook(refuse)
    with pytest.warns(RuntimeWarning, match="no epsilon canary.*has one epsilon"):
        rows = held_top_rows(record(model)[0])
    whole = held_top_rows(record(reference())[0])
    assert list(rows.twins) == list(whole.twins)
    assert set(whole.canaries) - set(rows.canaries) == {"epsilon"}


def test_the_positions_canary_of_an_encoder_decoder_moves_the_decoders_positions():
    sizes = models.SIZES | {"head_dim": 16}
    config = needs("transformers").T5GemmaConfig(encoder=sizes, decoder=sizes, vocab_size=64)
    model = models.seeded("T5GemmaForConditionalGeneration", config)
    run = tt.Run([[5, 6, 7, 8, 9, 10]])
    run.add(0, [11, 12, 13])
    moved = np.abs(held_top_rows(tt.score(model, run)[0]).canaries["positions"].astype(float))
    assert moved[0].max() < 1e-4 < moved[1].max()  # The first row comes before the gap.


def test_the_positions_canary_stays_inside_a_table_as_long_as_the_input():
    def look_up(module, args, given):
        if (positions := given.get("position_ids")) is not None and given["input_ids"].shape[1] > 1:
            assert positions.max() < given["input_ids"].shape[1]

    model = copy.deepcopy(reference())
    model.model.register_forward_pre_hook(look_up, with_kwargs=True)
    assert "positions" in held_top_rows(record(model)[0]).canaries


def test_running_out_of_memory_gives_no_golden_without_noise():
    torch = needs("torch")
    with pytest.raises(RuntimeError) as on_host:
        torch.empty(1 << 60, dtype=torch.uint8)
    for error in (on_host.value, torch.cuda.OutOfMemoryError("CUDA out of memory")):
        with pytest.raises(type(error), match="The twins need more memory"):
            record(without_twins(error))


def test_precisions_are_checked_before_the_work():
    with pytest.raises(ValueError, match="no precision 'int3': choose from fp32"):
        record(reference(), precisions=["int3"])
    with pytest.raises(ValueError, match="in float32"):
        record(reference(), precisions=["bf16"], dtype="bfloat16")
    run = record(reference(), dtype="bfloat16")
    assert held_top_rows(run[0]) is None
    with pytest.raises(ValueError, match="Hugging Face model"):
        tt.score(lambda tokens: np.zeros((len(tokens), 300)), run, precisions="bf16")


def test_a_soft_cap_on_the_attention_is_kept():
    model = models.decoder("Gemma2", head_dim=16, attn_logit_softcapping=0.1)
    before = model.config._attn_implementation  # It is "sdpa" in some releases of transformers.
    golden = tt.record(model, [[3, 4, 5, 6, 7]], max_new_tokens=3, precisions=())
    assert model.config._attn_implementation == before
    model.set_attn_implementation("eager")
    models.assert_greedy(golden[0], model, golden.prompts[0])


def test_an_encoders_soft_cap_is_kept_too():
    transformers, sizes = needs("transformers"), models.SIZES | {"head_dim": 16}
    sizes |= {"attn_logit_softcapping": 0.01, "bos_token_id": 0}
    parts = {name: transformers.T5GemmaModuleConfig(**sizes) for name in ("encoder", "decoder")}
    config = transformers.T5GemmaConfig(**parts, vocab_size=sizes["vocab_size"])
    model = models.seeded("T5GemmaForConditionalGeneration", config)
    model.config.use_cache = False  # transformers 4.56 cannot make this model's cache.
    (run := tt.Run([[3, 4, 5, 6, 7]], max_new_tokens=1)).add(0, [8])
    row = tt.score(model, run, precisions=())[0].logits[0]
    model.config.encoder._attn_implementation = model.config.decoder._attn_implementation = "eager"
    np.testing.assert_allclose(row, models.next_logits(model, run.prompts[0], []), atol=1e-4)
