"""Which engines run on which models, and what a right verdict says of each fault."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.verdicts.causes import Canary, Cause
from benchmarks.verdicts.engines import faults, variants
from benchmarks.verdicts.engines.base import Engine, Generate
from benchmarks.verdicts.engines.decoder import Decoder
from benchmarks.verdicts.engines.llama_cpp import LlamaCpp, converts
from benchmarks.verdicts.engines.onnx_runtime import OnnxRuntime, exports
from benchmarks.verdicts.models import Model

CORRECT = [
    # Without fused attention, a model's other engines are eager too.
    Engine("torch-sdpa", Decoder.generate, applies_to=lambda model: model.has_fused_attention),
    Engine("torch-eager", variants.Eager.generate),
    Engine("torch-unbatched", variants.Unbatched.generate),
    Engine(
        "torch-chunked-prefill",
        variants.ChunkedPrefill.generate,
        applies_to=lambda model: not model.has_encoder,
    ),
    Engine("torch-float32-head", variants.Float32Head.generate),
    Engine("torch-bfloat16-log-softmax", variants.NarrowLogSoftmax.generate),
    Engine("torch-autocast", variants.Autocast.generate),
    Engine("llama.cpp-bf16", LlamaCpp("bf16"), applies_to=converts),
    Engine("llama.cpp-f16", LlamaCpp("f16"), applies_to=converts),
    Engine("onnxruntime-bfloat16-storage", OnnxRuntime("bfloat16"), applies_to=exports),
]


def _other(name: str, generate: Generate, precision: str) -> Engine:
    models = ("tiny-llama", "distilgpt2", "pythia-14m", "smollm2-135m-base")
    return Engine(name, generate, precision, lambda model: model.name in models)


OTHER_PRECISIONS = [
    _other("torch-float32", variants.Float32.generate, "fp32"),
    _other("torch-float16", variants.Float16.generate, "fp16"),
    _other("torch-int8-weights", variants.Int8Weights.generate, "w8a16"),
    _other("torch-float8", variants.Float8.generate, "fp8"),
    _other("onnxruntime-float32", OnnxRuntime("float32"), "fp32"),
    _other("llama.cpp-f16-as-fp16", LlamaCpp("f16"), "fp16"),
    _other("llama.cpp-q8_0", LlamaCpp("q8_0"), "w8a8"),
    _other("llama.cpp-q4_0", LlamaCpp("q4_0"), "w4a16"),
]


def _fault(
    name: str,
    decoder: type[Decoder],
    *causes: Cause,
    canary: Canary | None = None,
    needs: Callable[[Model], bool] = lambda model: True,
) -> Engine:
    return Engine(name, decoder.generate, "bf16", needs, causes, canary)


FAULTY = [
    _fault(
        "4-bit-weights", faults.FourBitWeights, Cause.EVERY_STEP, canary=Canary.FOUR_BIT_WEIGHTS
    ),
    _fault("scaled-layer", faults.ScaledLayer, Cause.EVERY_STEP, canary=Canary.SCALED_LAYER),
    _fault("lost-bias", faults.LostBias, Cause.EVERY_STEP, needs=lambda model: model.has_biases),
    _fault("norm-epsilon", faults.NormEpsilon, Cause.EVERY_STEP, canary=Canary.EPSILON),
    _fault(
        "attention-scale",
        faults.AttentionScale,
        Cause.EVERY_STEP,
        canary=Canary.ATTENTION_SCALE,
        needs=lambda model: model.has_attention_scale,
    ),
    _fault(
        "rope-base",
        faults.RopeBase,
        Cause.EVERY_STEP,
        canary=Canary.ROPE_BASE,
        needs=lambda model: model.has_rope,
    ),
    Engine(
        "llama.cpp-rope-base",
        LlamaCpp("bf16", rope_divisor=10),
        applies_to=lambda model: model.has_rope and converts(model),
        causes=(Cause.EVERY_STEP,),
        canary=Canary.ROPE_BASE,
    ),
    _fault(
        "missing-soft-cap",
        faults.MissingSoftCap,
        Cause.EVERY_STEP,
        needs=lambda model: model.has_soft_cap,
    ),
    _fault(
        "doubled-start-token",
        faults.DoubledStartToken,
        Cause.EVERY_STEP,
        needs=lambda model: model.has_start_token,
    ),
    _fault(
        "positions-off-by-one",
        faults.PositionsOffByOne,
        Cause.POSITIONS,
        Cause.DECODE_STEPS,
        canary=Canary.POSITIONS,
    ),
    _fault("lost-slot", faults.LostSlot, Cause.DECODE_STEPS, canary=Canary.LOST_SLOT),
    _fault("wrong-window", faults.WrongWindow, Cause.LENGTH, canary=Canary.LOST_WINDOW),
    _fault(
        "ignored-window", faults.IgnoredWindow, Cause.LENGTH, needs=lambda model: model.has_window
    ),
    _fault("4-bit-cache", faults.FourBitCache, Cause.DECODE_STEPS),
    _fault("stale-slot", faults.StaleSlot, Cause.BLOCK_BOUNDARIES, canary=Canary.BLOCK_BOUNDARIES),
    _fault("unmasked-padding", faults.UnmaskedPadding, Cause.PADDING),
    _fault(
        "swapped-caches",
        faults.SwappedCaches,
        Cause.SWAPPED_REQUESTS,
        Cause.SOME_REQUESTS,
        canary=Canary.ONE_REQUEST,
    ),
    _fault("swapped-outputs", faults.SwappedOutputs, Cause.SWAPPED_REQUESTS),
    _fault("temperature", faults.Temperature, Cause.TEMPERATURE, canary=Canary.TEMPERATURE),
    _fault("repetition-penalty", faults.RepetitionPenalty, Cause.PENALTY, canary=Canary.PENALTY),
    _fault("late-log-probs", faults.LateLogProbs, Cause.STEP_OFF),
    _fault("raw-logits", faults.RawLogits, Cause.NOT_NORMALISED),
    _fault(
        "renormalised-top-k", faults.RenormalisedTopK, Cause.NOT_NORMALISED, canary=Canary.TOP_K
    ),
]


@dataclass(frozen=True)
class Case:
    """One run. Its `name` seeds its prompts, so no two runs have the same ones."""

    model: Model
    engine: Engine
    repeat: int = 0

    @property
    def name(self) -> str:
        return f"{self.model.name}/{self.engine.name}.{self.repeat}"


def cases_of(model: Model) -> list[Case]:
    cases = [Case(model, engine, n) for engine in CORRECT for n in range(_repeats(model, engine))]
    cases += [Case(model, engine) for engine in FAULTY + OTHER_PRECISIONS]
    return [case for case in cases if case.engine.applies_to(model)]


def _repeats(model: Model, engine: Engine) -> int:
    # conda-forge's llama.cpp uses no AVX, and takes ten times as long as torch.
    return 1 if model.repository and isinstance(engine.generate, LlamaCpp) else model.repeats
