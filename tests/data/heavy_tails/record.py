"""Writes the runs in this folder: python -m tests.data.heavy_tails.record"""

from pathlib import Path

import torch

from benchmarks.verdicts.engines.variants import Eager
from benchmarks.verdicts.models import MODELS, Checkpoint
from benchmarks.verdicts.prompts import NEW_TOKENS, prompt_set
from tenspan import testing as tt

FOLDER = Path(__file__).parent
REQUESTS = {"pythia-31m/torch-eager.0": 6, "pythia-31m/torch-eager.1": 5}

if __name__ == "__main__":
    checkpoint = Checkpoint(MODELS["pythia-31m"], FOLDER)
    prompts, replies = [], []
    for name, request in REQUESTS.items():
        batch = prompt_set(checkpoint, name)
        prompts.append(batch[request])
        replies.append(Eager.generate(checkpoint, batch, NEW_TOKENS)[request])
    run = tt.Run(prompts, max_new_tokens=NEW_TOKENS, ignore_eos=True)
    for request, reply in enumerate(replies):
        run.add(request, reply.tokens, top_log_probs=reply.top_log_probs)
    run.save(FOLDER / "eager")
    golden = tt.score(checkpoint.load(torch.float32), run, precisions=["bf16"])
    golden.compact().save(FOLDER / "golden")
