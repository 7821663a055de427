"""Checks a batched bfloat16 beam search of T5 against a golden in float32.

python examples/verify_t5_beams.py
"""

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from tenspan import testing as tt

MODEL = "google-t5/t5-small"
PROMPTS = [
    "translate English to German: Thank you.",
    "translate English to French: The river froze early that year.",
    "translate English to German: She opened the letter and read it twice.",
    "translate English to French: The committee met on Tuesday to discuss the new budget.",
]


def search(model, golden, *, masks_padding=True):
    """All prompts as one padded batch."""
    prompts, width = list(golden.prompts.values()), golden.beam_width
    longest = max(map(len, prompts))
    ids = torch.tensor([prompt + [golden.pad_id] * (longest - len(prompt)) for prompt in prompts])
    result = model.generate(
        ids,
        attention_mask=(ids != golden.pad_id).long() if masks_padding else torch.ones_like(ids),
        num_beams=width,
        num_return_sequences=width,
        length_penalty=0.0,
        max_new_tokens=golden.max_new_tokens,
        return_dict_in_generate=True,
        output_scores=True,
    )
    log_probs = model.compute_transition_scores(
        result.sequences, result.scores, result.beam_indices
    )
    run, requests = golden.blank(), list(golden.prompts)
    for row, tokens in enumerate(result.sequences[:, 1:].tolist()):
        count = tokens.index(golden.end_id) + 1 if golden.end_id in tokens else len(tokens)
        run.add(
            requests[row // width],
            tokens[:count],
            beam=row % width,
            log_probs=log_probs[row, :count],
            cum_log_prob=result.sequences_scores[row],
        )
    return run


def main():
    reference = AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    golden = tt.record(reference, PROMPTS, max_new_tokens=12, beam_width=3, tokenizer=tokenizer)
    model = AutoModelForSeq2SeqLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    correct, faulty = search(model, golden), search(model, golden, masks_padding=False)
    checks = {
        "bfloat16": (golden, correct, "bf16"),
        "bfloat16, scored": (tt.score(reference, correct), correct, "bf16"),
        "bfloat16, attending to padding": (golden, faulty, "bf16"),
    }
    reports = {title: tt.verify(*check, tokenizer=tokenizer) for title, check in checks.items()}
    for title, report in reports.items():
        print(f"== {title}\n{report}\n")
    return reports


if __name__ == "__main__":
    main()
