"""`record`"""

import functools
import resource
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks.harness import Ceiling, Growth, featured
from benchmarks.memory import in_new_process, peak_growth
from tenspan import testing as tt

VOCABULARY = 32_000


def model():
    """Its weights are tiny beside its logits, so the costs are `record`'s own."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def recorded(reference, lengths, beam_width=1):
    prompts = [tt.consecutive_tokens(length, VOCABULARY) for length in lengths]
    return tt.record(reference, prompts, max_new_tokens=16, beam_width=beam_width, ignore_eos=True)


def peak_over_held(lengths, beam_width):
    reference = model()
    recorded(reference, [1], 2)  # imports what is loaded on first use
    peak = peak_growth(lambda: recorded(reference, lengths, beam_width))
    rows_held = sum(lengths) + 16 * beam_width * len(lengths)
    return peak / (rows_held * VOCABULARY * 4)


def memory(job, lengths, beam_width=1):
    measure = functools.partial(in_new_process, peak_over_held, lengths, beam_width)
    return Ceiling(f"peak memory, {job}", measure, 2.5, "× the golden")


def smollm2(**changes):
    """SmolLM2-135M's shape with random weights, which cost the same and need no download."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    options = {"vocab_size": 49_152, "tie_word_embeddings": True, **sizes, **heads}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**options | changes))


def cost_of(precisions):
    """The seconds that 8 prompts of 32 tokens and 32 new ones take, and the process's peak."""
    reference, prompts = smollm2(), [list(range(n, n + 32)) for n in range(8)]
    tt.record(reference, [[1]], max_new_tokens=2, precisions=precisions)
    start = time.perf_counter()
    tt.record(reference, prompts, max_new_tokens=32, ignore_eos=True, precisions=precisions)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@functools.cache
def cost_of_noise():
    with_noise, without = (in_new_process(cost_of, names) for names in (("bf16", "fp16"), ()))
    return with_noise[0] / without[0], with_noise[1] / without[1]


def compact_megabytes():
    reference = smollm2(num_hidden_layers=1, hidden_size=72, intermediate_size=64)
    prompts = [list(range(n, n + 86)) for n in range(16)]
    golden = tt.record(reference, prompts, max_new_tokens=64, ignore_eos=True)
    with tempfile.TemporaryDirectory() as folder:
        golden.compact().save(folder)
        return Path(folder, "run.safetensors").stat().st_size / 1e6


def rows():
    job, unit = "a 135M model with two precisions and the canaries", "× `record` without them"
    yield featured(Ceiling(f"time, {job}", lambda: cost_of_noise()[0], 3, unit))
    yield featured(Ceiling(f"peak memory, {job}", lambda: cost_of_noise()[1], 1.3, unit))
    job = "a compact golden of 16 prompts of 86 tokens, with 64 new tokens each"
    yield featured(Ceiling(job, compact_megabytes, 2, "MB"))
    yield featured(memory("160 short prompts and one of 2,000 tokens", [16] * 160 + [2000]))
    yield featured(memory("16 beams on a prompt of 2,000 tokens", [2000], 16))
    reference = model()
    yield Growth(
        "record, 20 requests against 2",
        lambda: recorded(reference, [16] * 2),
        lambda: recorded(reference, [16] * 20),
        lambda golden: [len(golden[key].logits) for key in golden] == [16] * 20,
    )
