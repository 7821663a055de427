"""`record`"""

import functools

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


def rows():
    yield featured(memory("160 short prompts and one of 2,000 tokens", [16] * 160 + [2000]))
    yield featured(memory("16 beams on a prompt of 2,000 tokens", [2000], 16))
    reference = model()
    yield Growth(
        "record, 20 requests against 2",
        lambda: recorded(reference, [16] * 2),
        lambda: recorded(reference, [16] * 20),
        lambda golden: [len(golden[key].logits) for key in golden] == [16] * 20,
    )
