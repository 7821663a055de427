"""The scoreboard's correct engines are correct, and its faulty ones are not."""

import random

import pytest

pytest.importorskip("transformers")
pytest.importorskip("gguf")
pytest.importorskip("onnx")

import torch
import transformers

from benchmarks.verdicts.cases import FAULTY
from benchmarks.verdicts.engines import faults, quantise, variants
from benchmarks.verdicts.engines.decoder import Decoder
from benchmarks.verdicts.engines.llama_cpp import LlamaCpp, converts
from benchmarks.verdicts.engines.onnx_runtime import OnnxRuntime, exports
from benchmarks.verdicts.models import MODELS, Model
from tests.support.common import needs, needs_program

pytestmark = pytest.mark.heavy

FAMILIES = sorted({model.family for model in MODELS.values()})
PROMPTS = [random.Random(n).sample(range(3, 256), n) for n in (12, 40, 17, 30, 45, 21)]
STEPS = 18


@torch.no_grad()
def generated_by_transformers(checkpoint, prompt, count):
    settings = transformers.GenerationConfig(
        max_new_tokens=count, eos_token_id=-1, output_logits=True, return_dict_in_generate=True
    )
    result = checkpoint.load(torch.float32).generate(torch.tensor([prompt]), settings)
    return result.sequences[0, -count:].tolist(), torch.cat(result.logits).log_softmax(-1)


def assert_like_transformers(generate, checkpoint, tolerance=1e-4):
    prompts = PROMPTS[:2]
    for prompt, reply in zip(prompts, generate(checkpoint, prompts, 6), strict=True):
        tokens, log_probs = generated_by_transformers(checkpoint, prompt, 6)
        assert reply.tokens == tokens
        for top, row in zip(reply.top_log_probs, log_probs, strict=True):
            assert list(top.values()) == pytest.approx(row.topk(10).values.tolist(), abs=tolerance)
            assert list(top.values()) == pytest.approx(row[list(top)].tolist(), abs=tolerance)


def in_float32(decoder):
    return type("InFloat32", (decoder,), {"dtype": torch.float32, "products": torch.float32})


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "decoder",
    [
        Decoder,
        variants.Eager,
        variants.Unbatched,
        variants.ChunkedPrefill,
        variants.Float32Head,
        variants.NarrowLogSoftmax,
        variants.Autocast,
    ],
)
def test_a_correct_engine_in_float32_generates_what_transformers_does(tiny, decoder, family):
    assert_like_transformers(in_float32(decoder).generate, tiny(family))


@pytest.mark.parametrize("family", [f for f in FAMILIES if exports(Model(f, f))])
def test_onnx_runtime_in_float32_generates_what_transformers_does(tiny, family):
    needs("onnx")
    assert_like_transformers(OnnxRuntime("float32"), tiny(family))


def test_onnx_runtime_keeps_the_rounding_of_the_cache(tiny):
    needs("onnx")

    class Rounded(variants.Float32):
        def edit(self, network):
            for weight in network.parameters():
                weight.copy_(weight.bfloat16())

        def attend(self, store, *new):
            return store(*(tensor.bfloat16().float() for tensor in new))

    engines = OnnxRuntime("bfloat16"), Rounded.generate
    found, expected = (run(tiny("llama"), PROMPTS[:1], 1)[0].top_log_probs[0] for run in engines)
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", [f for f in FAMILIES if converts(Model(f, f))])
def test_llama_cpp_in_float32_generates_what_transformers_does(tiny, family):
    needs_program("llama-quantize")
    # Even then its cache and its table for GELU are float16.
    assert_like_transformers(LlamaCpp("f32"), tiny(family), tolerance=1e-2)


def test_llama_cpp_with_a_wrong_rope_base_has_the_same_fault_as_torch(tiny):
    needs_program("llama-quantize")
    engines = (
        LlamaCpp("f32", rope_divisor=10),
        in_float32(faults.RopeBase).generate,
        LlamaCpp("f32"),
    )
    found, expected, correct = (
        run(tiny("llama"), PROMPTS[1:2], 1)[0].top_log_probs[0] for run in engines
    )
    assert found == pytest.approx(expected, abs=1e-2)
    assert found != pytest.approx(correct, abs=1e-1)


@pytest.mark.parametrize(
    ("engine", "family"),
    [
        pytest.param(engine, family, id=f"{engine.name}-{family}")
        for engine in FAULTY
        for family in ("gpt_neox", "t5", "gemma2")
        if engine.applies_to(Model(family, family)) and "llama.cpp" not in engine.name
    ],
)
def test_a_fault_changes_the_output_and_leaves_the_shared_model_alone(tiny, engine, family):
    checkpoint = tiny(family)
    correct = Decoder.generate(checkpoint, PROMPTS, STEPS)
    assert engine.generate(checkpoint, PROMPTS, STEPS) != correct
    assert Decoder.generate(checkpoint, PROMPTS, 2)[0].top_log_probs == correct[0].top_log_probs[:2]


@pytest.mark.parametrize(
    ("fault", "first_wrong_steps"),
    [
        (faults.ScaledLayer, [0, 0, 0, 0, 0, 0]),
        (faults.PositionsOffByOne, [1, 1, 1, 1, 1, 1]),
        (faults.LostSlot, [1, 1, 1, 1, 1, 1]),
        (faults.FourBitCache, [1, 1, 1, 1, 1, 1]),
        # Step n feeds the token at the position of the prompt's length + n - 1.
        (faults.StaleSlot, [5, 9, 16, 3, 4, 12]),
        (faults.WrongWindow, [None, 9, None, None, 4, None]),
        (faults.UnmaskedPadding, [0, 0, 0, 0, None, 0]),
        (faults.SwappedCaches, [None, None, 1, None, None, 1]),
    ],
)
def test_a_fault_starts_where_its_cause_says(tiny, fault, first_wrong_steps):
    def first_difference(one, other):
        steps = enumerate(zip(one.top_log_probs, other.top_log_probs, strict=True))
        return next((n for n, (a, b) in steps if a != pytest.approx(b, abs=1e-4)), None)

    runs = [in_float32(kind).generate(tiny("llama"), PROMPTS, STEPS) for kind in (Decoder, fault)]
    assert list(map(first_difference, *runs)) == first_wrong_steps


def test_four_bit_rounding_is_that_of_gguf():
    gguf = needs("gguf")
    values = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    kind = gguf.GGMLQuantizationType.Q4_0
    expected = gguf.dequantize(gguf.quantize(values.numpy(), kind), kind)
    # GGUF keeps its scales in float16.
    torch.testing.assert_close(quantise.int4(values), torch.tensor(expected), rtol=1e-3, atol=0)


def test_float8_has_a_scale_for_each_block():
    values = torch.zeros(1, 130)
    values[0, [0, 1, 128, 129]] = torch.tensor([448, 17.5, 448 / 1024, 17.5 / 1024])
    # Between 16 and 32, E4M3 holds the even numbers.
    assert quantise.fp8(values, 1)[0, [1, 129]].tolist() == [18, 18 / 1024]
