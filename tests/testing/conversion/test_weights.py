"""`weights`, on checkpoints that the formats' own libraries and programs wrote."""

import json

import ml_dtypes
import numpy as np
import pytest
from typer.testing import CliRunner

import tenspan as ts
from tenspan.cli.app import app
from tenspan.testing import weights
from tests.support import models
from tests.support.browser import open_page
from tests.support.common import needs, needs_program, run_python

WIDTH = 256
LAYER = "model.layers.0."
NAMES = {
    "model.embed_tokens.weight": "token_embd.weight",
    f"{LAYER}input_layernorm.weight": "blk.0.attn_norm.weight",
    f"{LAYER}self_attn.q_proj.weight": "blk.0.attn_q.weight",
    f"{LAYER}self_attn.v_proj.weight": "blk.0.attn_v.weight",
    f"{LAYER}mlp.up_proj.weight": "blk.0.ffn_up.weight",
}
EMBEDDING, NORM, Q, V, UP = NAMES


def original():
    rng = np.random.default_rng(0)
    found = {name: 0.02 * rng.standard_t(5, (WIDTH, WIDTH)).astype(np.float32) for name in NAMES}
    return found | {NORM: rng.uniform(0.5, 2, WIDTH).astype(np.float32)}


def saved(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    ts.save(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def source(tmp_path):
    return saved(tmp_path / "original", original(), num_attention_heads=4)


def as_gguf(path, tensors, kind="Q8_0", architecture="qwen2"):
    gguf = needs("gguf")
    writer = gguf.GGUFWriter(path, architecture)
    for name, t in tensors.items():
        stored = gguf.GGMLQuantizationType[kind if t.ndim > 1 else "F32"]
        writer.add_tensor(NAMES.get(name, name), gguf.quantize(t, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_fp8(tensors, block=128):
    found = dict(tensors)
    for name in (Q, V, UP):
        blocks = tensors[name].reshape(WIDTH // block, block, -1, block)
        scales = abs(blocks).max((1, 3), keepdims=True) / 448
        found[name] = (blocks / scales).reshape(WIDTH, WIDTH).astype(ml_dtypes.float8_e4m3fn)
        found[f"{name}_scale_inv"] = scales[:, 0, :, 0]
    return found


def changed(t, key, value):
    t = t.copy()
    t[key] = value
    return t


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1", "MXFP4"])
def test_plain_rounding_has_a_noise_ratio_near_one(source, tmp_path, kind):
    found = weights(source, as_gguf(tmp_path / "a.gguf", original(), kind))
    assert found.ok
    assert {tensor.name: tensor.actual_name for tensor in found.tensors} == NAMES
    assert all(0.8 < found.tensor(name).noise_ratio < 1.3 for name in (EMBEDDING, Q, V, UP))


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize(
    "change",
    [
        lambda t: t * 1.05,
        lambda t: t.T.copy(),
        lambda t: changed(t, 7, 0),
        lambda t: changed(t, np.s_[:, 7], 0),
        lambda t: changed(t, np.s_[9, 32:64], 0),
        lambda t: t[:-1],
        lambda t: t * 0,
    ],
)
def test_a_damaged_weight_fails_by_name_and_ranks_first(source, tmp_path, kind, change):
    found = weights(
        source, as_gguf(tmp_path / "a.gguf", original() | {V: change(original()[V])}, kind)
    )
    assert (found.bad, found.tensors[0].name) == ([V], V)


def test_a_nan_fails(source, tmp_path):
    damaged = original() | {V: changed(original()[V], (3, 3), np.nan)}
    assert "NaN" in weights(source, saved(tmp_path / "a", damaged)).tensor(V).problem


def test_each_architecture_has_its_own_arrangement(source, tmp_path):
    tensors = original()
    permuted = tensors[Q].reshape(4, 2, -1, WIDTH).swapaxes(1, 2).reshape(WIDTH, WIDTH)
    for architecture, change in [("llama", {Q: permuted}), ("gemma2", {NORM: tensors[NORM] + 1})]:
        path = tmp_path / "a.gguf"
        assert weights(source, as_gguf(path, tensors | change, architecture=architecture))
        for found in (
            weights(source, as_gguf(path, tensors, architecture=architecture)),
            weights(source, as_gguf(path, tensors | change)),
        ):
            assert found.bad == list(change)


def test_an_unknown_arrangement_is_inconclusive(source, tmp_path):
    tensors = original() | {NORM: original()[NORM] + 1}
    found = weights(source, as_gguf(tmp_path / "a.gguf", tensors, architecture="nemotron"))
    assert found.verdict == "inconclusive"
    assert "replay" in found.remedy


def test_tied_embeddings(source, tmp_path):
    tensors, path = original(), tmp_path / "a.gguf"
    assert weights(source, as_gguf(path, tensors | {"output.weight": tensors[EMBEDDING]}))
    found = weights(source, as_gguf(path, tensors | {"output.weight": tensors[V]}))
    assert found.bad == ["lm_head.weight"]
    as_gguf(path, tensors)
    assert weights(saved(source, tensors | {"lm_head.weight": tensors[EMBEDDING]}), path)
    found = weights(saved(source, tensors | {"lm_head.weight": tensors[V]}), path)
    assert found.bad == ["lm_head.weight"]
    assert "the head is missing" in found.tensors[0].hint


def test_experts_are_found_in_their_stack(tmp_path):
    tensors = original()
    experts = {
        f"{LAYER}mlp.experts.{n}.up_proj.weight": tensors[name] for n, name in enumerate((Q, V, UP))
    }
    source = saved(tmp_path / "original", experts)
    for order, bad in [((Q, V, UP), []), ((Q, UP, V), list(experts)[1:])]:
        stack = {"blk.0.ffn_up_exps.weight": np.stack([tensors[name] for name in order])}
        found = weights(source, as_gguf(tmp_path / "a.gguf", stack, architecture="qwen3moe"))
        assert (found.ok, sorted(found.bad)) == (not bad, bad)


def test_weights_that_only_one_side_has_fail(source, tmp_path):
    tensors = original()
    tensors["blk.1.ffn_up.weight"] = tensors.pop(UP)
    path = as_gguf(tmp_path / "a.gguf", tensors | {"rope_freqs.weight": tensors[NORM]})
    assert weights(source, path).bad == [UP, "blk.1.ffn_up.weight"]
    assert weights(source, path, exclude="*up*")


def test_a_weight_without_a_known_name_leaves_a_doubt(source, tmp_path):
    saved(source, original() | {f"{LAYER}mystery.weight": original()[V]})
    found = weights(source, as_gguf(tmp_path / "a.gguf", original()))
    assert (found.verdict, found.unmatched) == ("inconclusive", (f"{LAYER}mystery.weight",))


def test_one_gguf_against_another(tmp_path):
    first = as_gguf(tmp_path / "f16.gguf", original(), "F16", "llama")
    second = as_gguf(tmp_path / "q.gguf", original() | {V: -original()[V]}, "Q4_0", "llama")
    assert weights(first, second).bad == [NAMES[V]]


@pytest.mark.parametrize("block", [128, 32, WIDTH])
def test_fp8_passes_with_any_block(source, tmp_path, block):
    found = weights(source, saved(tmp_path / "fp8", as_fp8(original(), block)))
    assert found.ok
    assert 0.9 < found.tensors[0].noise_ratio < 1.1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda s: 1 / s, "its scale is inverted"),
        (lambda s: s.T.copy(), "its scales are transposed"),
        (lambda s: s[:, :1].repeat(3, 1), "its scales have the shape"),
        (np.ones_like, "times what fp8 explains"),
    ],
)
def test_a_wrong_fp8_scale(source, tmp_path, change, words):
    tensors = as_fp8(original())
    tensors[f"{V}_scale_inv"] = change(tensors[f"{V}_scale_inv"])
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    found = weights(source, saved(tmp_path / "fp8", tensors, quantization_config=config))
    assert found.bad == [V]
    assert words in str(found)


def test_a_model_that_was_loaded_in_16_bits_passes(source, tmp_path):
    rounded = {n: t.astype(ml_dtypes.bfloat16).astype(np.float32) for n, t in original().items()}
    assert weights(source, saved(tmp_path / "a", rounded))


def test_smoothing_is_inconclusive_and_hides_no_other_fault(source, tmp_path):
    tensors, factors = original(), np.random.default_rng(1).uniform(0.5, 2, WIDTH).astype("f4")
    tensors |= {NORM: tensors[NORM] / factors, Q: tensors[Q] * factors, V: tensors[V] * factors}
    found = weights(source, saved(tmp_path / "a", as_fp8(tensors)))
    assert found.verdict == "inconclusive"
    assert "SmoothQuant" in found.doubt
    damaged = tensors | {UP: tensors[UP].T.copy()}
    assert weights(source, saved(tmp_path / "a", as_fp8(damaged))).bad == [UP]
    unfolded = tensors | {NORM: original()[NORM]}
    assert sorted(weights(source, saved(tmp_path / "a", as_fp8(unfolded))).bad) == [Q, V]


def test_smoothing_excuses_no_wrong_scale(source, tmp_path):
    tensors, factors = original(), np.random.default_rng(1).uniform(0.5, 2, WIDTH).astype("f4")
    tensors |= {NORM: tensors[NORM] / factors, Q: tensors[Q] * factors}
    assert weights(source, saved(tmp_path / "a", tensors)).verdict == "inconclusive"
    converted = as_fp8(tensors, WIDTH)
    converted[f"{UP}_scale_inv"] = 1 / converted[f"{UP}_scale_inv"]
    converted[f"{V}_scale_inv"] = 2 * converted[f"{V}_scale_inv"]
    assert weights(source, saved(tmp_path / "a", converted)).bad == [UP, V]


def test_an_unknown_architecture_excuses_no_nan_and_no_absent_weight(source, tmp_path):
    tensors = original() | {NORM: original()[NORM] * np.nan}
    del tensors[UP]
    found = weights(source, as_gguf(tmp_path / "a.gguf", tensors, architecture="nemotron"))
    assert sorted(found.bad) == [NORM, UP]


def test_buffers_and_other_tied_names(tmp_path):
    shared, mask = original()[EMBEDDING], np.triu(np.full((4, 4), -np.inf, np.float32), 1)
    once = {"shared.weight": shared, "flags": mask < 0, "mask": mask, "attn.q_scale": shared[0]}
    first = saved(tmp_path / "a", once)
    second = saved(tmp_path / "b", once | {"encoder.embed_tokens.weight": shared})
    assert weights(first, second)
    assert weights(second, first)
    assert weights(first, saved(second, once | {"attn.q_scale": shared[1]})).bad == ["attn.q_scale"]


def test_a_config_that_unties_a_missing_head_fails(source, tmp_path):
    converted = saved(tmp_path / "a", original(), tie_word_embeddings=False)
    assert weights(source, converted).bad == ["lm_head.weight"]


def run(*arguments):
    return CliRunner().invoke(app, ["weights", *map(str, arguments)], catch_exceptions=False)


def test_the_command(source, tmp_path):
    assert run(source, saved(tmp_path / "a", as_fp8(original()))).exit_code == 0
    damaged = saved(tmp_path / "a", as_fp8(original() | {V: original()[V].T.copy()}))
    done = run(source, damaged)
    assert (done.exit_code, done.stdout.split(";")[0]) == (1, f"FAIL: the worst tensor is {V}")
    report = json.loads(run(source, damaged, "--json").stdout, parse_constant=pytest.fail)
    assert (report["verdict"], report["first_bad"], report["bad"]) == ("fail", V, [V])
    ratios = [tensor["noise_ratio"] for tensor in report["tensors"]]
    assert ratios == sorted(ratios, reverse=True)


@pytest.mark.heavy
def test_the_page(source, tmp_path):
    damaged = saved(tmp_path / "a", as_fp8(original() | {V: original()[V].T.copy()}))
    run(source, damaged, "--html", tmp_path / "page.html")
    assert "transposed" in open_page(tmp_path / "page.html").dom.find(id="first-bad").text


def test_bad_input(source, tmp_path):
    awq = saved(tmp_path / "awq", original(), quantization_config={"quant_method": "awq"})
    broken = saved(tmp_path / "broken", original())
    (broken / "config.json").write_text("{")
    for arguments, words in [
        ([source, awq], "quantised by 'awq'"),
        ([source, broken], "not a JSON object"),
        ([source, tmp_path / "none.gguf"], "no file or folder"),
        ([source, source, "--only", "x"], "matches no weight"),
    ]:
        done = run(*arguments)
        assert done.exit_code == 2
        assert words in " ".join(done.stderr.split())


@pytest.mark.heavy
def test_memory_does_not_grow_with_the_checkpoint_and_torch_is_not_imported(tmp_path):
    t = np.random.default_rng(0).normal(size=(1024, 1024)).astype(np.float32)
    source = saved(tmp_path / "a", {f"layers.{n}.weight": t[n:] for n in range(64)})  # 250 MiB
    grown = run_python(f"""
        import resource, sys
        from tenspan.testing import weights
        assert weights({str(source)!r}, {str(source)!r}, only="layers.0.*")
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        assert weights({str(source)!r}, {str(source)!r})
        assert "torch" not in sys.modules
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """)
    assert int(grown) < 30 << 10


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["q2_k", "q4_k_m", "q5_k_m", "q6_k", "iq4_xs"])
def test_k_quants_pass_with_rows_so_small_that_their_scales_underflow(tmp_path, kind):
    needs_program("llama-quantize")
    needs("gguf")
    quantisers = needs("examples.support.quantisers")
    model = models.decoder(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    model.model.embed_tokens.weight.data *= needs("torch").logspace(-6, 0, 64)[:, None]
    model.save_pretrained(tmp_path / "original")
    plain = needs("examples.support.llama_cpp_engine").write_gguf(model, tmp_path / "a.gguf", "f32")
    quantised = quantisers.llama_quantize(plain, tmp_path / "q.gguf", kind)
    assert weights(tmp_path / "original", quantised).ok


@pytest.mark.heavy
@pytest.mark.parametrize(
    "scheme",
    [
        {"num_bits": 8, "strategy": "channel"},
        {"num_bits": 4, "group_size": 16, "symmetric": False},
        {"num_bits": 8, "type": "float", "strategy": "channel"},
        {"num_bits": 8, "type": "float", "strategy": "tensor"},
    ],
)
def test_compressed_tensors(tmp_path, scheme):
    needs("compressed_tensors")
    quantisers, model = needs("examples.support.quantisers"), models.decoder().bfloat16()
    model.save_pretrained(source := tmp_path / "original")
    found = weights(
        source, converted := quantisers.save_compressed(model, tmp_path / "q", **scheme)
    )
    assert found.ok
    assert 0.9 < found.tensors[0].noise_ratio < 1.4
    quantisers.edit_checkpoint(converted, lambda tensors: tensors[f"{UP}_scale"].mul_(1.1))
    assert weights(source, converted).bad == [UP]
