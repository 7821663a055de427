"""`record`"""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

from benchmarks.harness import Ceiling, Growth
from tenspan import testing as tt

VOCABULARY = 32_000


def model():
    """Its weights are tiny beside its logits, so the figures are `record`'s own."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def recorded(reference, lengths, beam_width=1):
    prompts = [tt.consecutive_tokens(length, VOCABULARY) for length in lengths]
    return tt.record(reference, prompts, max_new_tokens=16, beam_width=beam_width, ignore_eos=True)


def peak_resident_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_over_held(lengths, beam_width):
    reference = model()
    recorded(reference, [1], 2)  # imports what is loaded on first use
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_resident_bytes()
    recorded(reference, lengths, beam_width)
    rows_held = sum(lengths) + 16 * beam_width * len(lengths)
    return (peak_resident_bytes() - before) / (rows_held * VOCABULARY * 4)


def memory(job, lengths, beam_width=1):
    def measure():
        # In a new process, as allocators reuse what earlier rows freed.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(peak_over_held, lengths, beam_width).result()

    return Ceiling(f"peak memory, {job}", measure, 2.5, "× the golden")


def rows():
    yield memory("16 short prompts and one of 200 tokens", [16] * 16 + [200])
    yield memory("160 short prompts and one of 2,000 tokens", [16] * 160 + [2000])
    yield memory("16 beams on a prompt of 200 tokens", [200], 16)
    yield memory("16 beams on a prompt of 2,000 tokens", [2000], 16)
    reference = model()
    yield Growth(
        "record, 40 requests against 4",
        lambda: recorded(reference, [16] * 4),
        lambda: recorded(reference, [16] * 40),
        lambda golden: [len(golden[key].logits) for key in golden] == [16] * 40,
    )
