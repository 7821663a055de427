"""Writes the runs in this folder: python -m tests.data.calibrated.record"""

from pathlib import Path

from benchmarks.verdicts.engines import faults
from benchmarks.verdicts.engines.decoder import Decoder
from benchmarks.verdicts.models import Checkpoint, Model
from benchmarks.verdicts.prompts import NEW_TOKENS, prompt_set
from tenspan import testing as tt

FOLDER = Path(__file__).parent
MODEL = Model("smollm2-135m", "llama", "HuggingFaceTB/SmolLM2-135M-Instruct")
ENGINES = {"bf16": Decoder, "lost_slot": faults.LostSlot, "rope_base": faults.RopeBase}

if __name__ == "__main__":
    checkpoint = Checkpoint(MODEL, FOLDER)
    prompts = prompt_set(checkpoint, "sample")
    golden = tt.record(checkpoint.source, prompts, max_new_tokens=NEW_TOKENS, ignore_eos=True)
    golden.compact().save(FOLDER / "golden")
    for name, engine in ENGINES.items():
        run = golden.blank()
        for request, reply in enumerate(engine.generate(checkpoint, prompts, NEW_TOKENS)):
            run.add(request, reply.tokens, top_log_probs=reply.top_log_probs)
        run.save(FOLDER / name)
